"""The formats' benchmark writes files that load and pass the benchmark's own checks."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "format_kernels.py"


def test_rate_and_time_imply_the_size_of_an_expert():
    flags = ["--formats", "Q4_K", "--experts", "8", "--repeats", "1"]
    result = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True, check=False)
    assert "| Q4_K" in result.stdout, result.stderr
    _, microseconds, gigabytes, *_ = result.stdout.splitlines()[-1].split(" | ")
    assert float(microseconds) * float(gigabytes) * 1e3 == pytest.approx(3 * 3072 * 1536 * 144 / 256, rel=0.1)
    assert result.returncode == ("MISSED" in result.stdout)
