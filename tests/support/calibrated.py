"""Whether test_tolerances.py has passed with today's inputs. As a program, it records that it has."""

import hashlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RECORD = ROOT / "tests/models/calibrated.sha256"
INPUTS = ("tests/models/test_tolerances.py", "tests/support/*.py", "requirements/test.txt", "requirements/sources.txt")


def digest() -> str:
    files = sorted(file for pattern in INPUTS for file in ROOT.glob(pattern))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest() + "\n"


def is_current() -> bool:
    return RECORD.exists() and RECORD.read_text() == digest()


if __name__ == "__main__":
    RECORD.write_text(digest())
