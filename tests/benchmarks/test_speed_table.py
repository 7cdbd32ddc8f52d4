"""The table's script, with a small model and a stand-in for the peer that reports fixed speeds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from results import read_rows
from support.v4_checkpoints import FLASH_CONFIG

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "speed_table.py"
PEER = """#!{python}
import json, sys
from pathlib import Path
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert Path(flags["-m"]).read_bytes().startswith(b"GGUF")
best = 0.5 if flags["-rtr"] == "1" else 0.1
print("a line of its log")
prefill = {{"n_prompt": int(flags["-p"]), "n_gen": 0, "samples_ts": [9 * best, best / 2, best]}}
print(json.dumps([prefill, {{"n_prompt": 0, "n_gen": int(flags["-n"]), "samples_ts": [0.4 - best / 2]}}], indent=1))
"""


def test_a_row_holds_the_peers_best_median(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(FLASH_CONFIG))
    peer = tmp_path / "peer"
    peer.write_text(PEER.format(python=sys.executable))
    peer.chmod(0o755)
    flags = ["--rows", "cpu_only", "--config", tmp_path / "config.json", "--repeats", "1", "--json", tmp_path / "runs"]
    flags += ["--results", tmp_path / "rows", "--commit", "0"]
    subprocess.run([sys.executable, SCRIPT, peer, *flags], check=True)

    decode, prefill = read_rows(tmp_path / "rows")
    assert (decode.peer, prefill.peer) == ({"tokens_per_s": 0.35}, {"tokens_per_s": 0.5})
    assert prefill.figures["times_peer"] == pytest.approx(2 * prefill.figures["tokens_per_s"], rel=1e-4)
    assert list(prefill.ceilings) == ["ram"]
    assert len(json.loads((tmp_path / "runs").read_text())["runs"]) == 3
