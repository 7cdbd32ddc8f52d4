"""Published launch lines serve small checkpoints, which lie where the lines say, and agree with transformers."""

import shlex

import pytest

from support import converted, launch_lines
from support.checkpoint import add_to_hub_cache
from support.noise import Rounding
from support.server import serve
from support.workloads import PREFILL, SHORT, check

LINES = {"v32-amxint4": launch_lines.DEEPSEEK_V32, "minimax": launch_lines.MINIMAX, "glm-nvfp4": launch_lines.GLM}


@pytest.mark.parametrize(
    "place",
    [pytest.param(("--device", "cpu"), id="cpu"), pytest.param(("--share-one-gpu",), id="gpu", marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("name", LINES)
def test_line(subjects, tmp_path, name, place):
    subject = subjects(name)
    add_to_hub_cache(subject.folder, tmp_path, "iAzure/GLM-4.5-NVFP4")
    paths = dict.fromkeys(("/nas/DeepSeek-V3.2", "/models/MiniMax-M2.1"), subject.folder)
    paths["/models/deepseek-v3.2-INT4"] = subject.folder / converted.FOLDER
    flags = [paths.get(word, word) for word in shlex.split(LINES[name])]
    with serve(*flags, *place, env={"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}) as server:
        check(server, subject, Rounding.GPU, PREFILL, SHORT)
        assert ("compute capability" in server.log) == ("cpu" not in place)
        assert f"{4 if 'glm' in name else 2} rank(s)" in server.log
