"""The table's script, with a small model and a stand-in for the peer that reports fixed speeds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.v4_checkpoints import FLASH_CONFIG

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "speed_table.py"
PEER = """#!{python}
import json, sys
from pathlib import Path
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert Path(flags["-m"]).read_bytes().startswith(b"GGUF")
best = {speed} if flags["-rtr"] == "1" else 0.1
print("a line of its log")
print(json.dumps([{{"samples_ts": [9 * best, best / 2, best]}}], indent=1))
"""


@pytest.mark.parametrize(("speed", "verdict"), [(0.5, "met"), (1e9, "MISSED")])
def test_a_row_is_judged_against_the_peers_best_median(tmp_path, speed, verdict):
    (tmp_path / "config.json").write_text(json.dumps(FLASH_CONFIG))
    peer = tmp_path / "peer"
    peer.write_text(PEER.format(python=sys.executable, speed=speed))
    peer.chmod(0o755)
    flags = ["--rows", "cpu_only", "--config", tmp_path / "config.json", "--repeats", "1", "--json", tmp_path / "runs"]
    result = subprocess.run([sys.executable, SCRIPT, peer, *flags], capture_output=True, text=True, check=False)

    prefill = next((line for line in result.stdout.splitlines() if "Prefill" in line), result.stderr)
    assert f"peer {speed:.1f} |" in prefill
    assert prefill.endswith(f"| {verdict} |")
    assert result.returncode == ("MISSED" in result.stdout)
    assert len(json.loads((tmp_path / "runs").read_text())["runs"]) == 3
