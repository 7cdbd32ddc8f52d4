"""Shared by the end-to-end tests: the server under test, small checkpoints, and oracles."""
