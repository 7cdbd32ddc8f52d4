#!/usr/bin/env bash
# Checks that the tests' tolerances lie between rounding noise and planted faults, and records the inputs with which that
# held. Until one of those changes, ./test.sh skips the check. Run it after ./test.sh, and commit the record.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."

rm -f tests/models/calibrated.sha256
.deps/venv/bin/python -m pytest -q tests/models/test_tolerances.py
.deps/venv/bin/python tests/support/calibrated.py
