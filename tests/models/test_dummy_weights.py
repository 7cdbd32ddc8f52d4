"""--load-format dummy serves finite, varied numbers from config.json alone."""

import shlex

import pytest

from support import v4_checkpoints
from support.checkpoint import add_to_hub_cache, write_config
from support.launch_lines import DEEPSEEK_V4
from support.server import serve
from support.setups import CPU
from support.workloads import Job, run


def assert_varied(server):
    for transcript in run(server, [Job(130, 10, seed=0), Job(20, 20, seed=1)]):
        likeliest_ids, likeliest_logprobs = transcript.ids[:, 1], transcript.logprobs[:, 1]
        assert len(likeliest_ids.unique()) > len(likeliest_ids) / 4
        assert len(likeliest_logprobs.unique()) > len(likeliest_logprobs) * 0.9
        assert (transcript.logprobs[:, 1] > transcript.logprobs[:, -1]).all()


@pytest.mark.parametrize(
    "name",
    [
        "v4-0731",
        "v4-fp8",
        "v41",
        "qwen3-fp8",
        "granite",
        "olmoe",
        "llama",
        "v32",
        "kimi-int4",
        "minimax",
        "glm",
        "qwen35",
        "flash-next",
        "glm-flash-fp8",
    ],
)
def test_config_alone_is_enough(subjects, tmp_path, name):
    with CPU.serve(write_config(tmp_path, subjects(name).checkpoint.config), "--load-format", "dummy") as server:
        assert_varied(server)


@pytest.mark.parametrize(
    "has_gpu", [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=pytest.mark.gpu)]
)
def test_launch_line(tmp_path, has_gpu):
    cache = tmp_path / ".cache/huggingface/hub"
    config = write_config(tmp_path / "config", v4_checkpoints.FLASH_CONFIG)
    add_to_hub_cache(config, cache, "deepseek-ai/DeepSeek-V4-Flash")
    env = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"} | ({} if has_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    flags = [flag.replace("~", str(tmp_path)) for flag in shlex.split(DEEPSEEK_V4)]
    with serve(*flags, "--load-format", "dummy", env=env) as server:
        assert_varied(server)
        assert ("everything runs on the CPU" in server.log) != has_gpu
