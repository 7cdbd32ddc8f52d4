"""Its place puts `support` on the import path of every test below."""

import os

# The server under test needs the other cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
