"""The formats' benchmark writes files that load and pass the benchmark's own checks."""

import subprocess
import sys
from pathlib import Path

import pytest

from results import read_rows

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "format_kernels.py"


def test_rate_and_time_imply_the_size_of_an_expert(tmp_path):
    flags = ["--formats", "Q4_K", "--experts", "8", "--repeats", "1", "--results", tmp_path / "rows", "--commit", "0"]
    subprocess.run([sys.executable, SCRIPT, *flags], check=True)
    (row,) = read_rows(tmp_path / "rows")
    expert_bytes = row.figures["microseconds"] * row.figures["gb_per_s"] * 1e3
    assert expert_bytes == pytest.approx(3 * 3072 * 1536 * 144 / 256, rel=0.1)
