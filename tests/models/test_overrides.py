"""--json-model-override-args changes the config of a folder and of a GGUF, in every command."""

import json

import pytest

from support.cases import YARN_ROPE
from support.gguf_checkpoints import converted_in_f32
from support.server import run
from support.setups import CPU
from support.workloads import PREFILL, check

ONE_LAYER = ("--json-model-override-args", '{"num_hidden_layers": 1}')


@pytest.fixture(scope="module")
def models(subjects, tmp_path_factory):
    llama = subjects("llama")
    return {"folder": llama.folder, "gguf": converted_in_f32(llama.checkpoint, tmp_path_factory.mktemp("gguf"))}


@pytest.mark.parametrize("container", ["folder", "gguf"])
def test_yarn(subjects, models, container):
    overrides = json.dumps({"rope_scaling": YARN_ROPE, "max_position_embeddings": 500})
    with CPU.serve(models[container], "--json-model-override-args", overrides) as server:
        check(server, subjects("llama-yarn"), CPU.rounding, PREFILL)
        assert "context length 500" in server.log


@pytest.mark.parametrize("container", ["folder", "gguf"])
def test_verify_runs_only_the_layers_that_are_left(models, container):
    result = run("verify", "--model", models[container], *CPU.flags, "--max-total-tokens", 512, "--json", *ONE_LAYER)
    assert len(json.loads(result.stdout)["blocks"]) == 2
    assert "Skipping 9 tensors of the layers after the first 1" in result.stderr


def test_bench(models):
    flags = ("--repeats", 1, "--prompt-tokens", 16, "--batch-sizes", 1)
    result = run("bench", "--model", models["gguf"], *CPU.flags, *flags, *ONE_LAYER)
    assert result.returncode == 0, result.stderr
    assert "Skipping 9 tensors" in result.stderr


def test_plan_of_a_config_alone(models):
    machine = ("--cores", 8, "--sockets", 1, "--ram-bandwidth", 50, "--ram", 64, "--gpu-memory", 16)
    assert ", 1 layers;" in run("plan", "--model", models["folder"] / "config.json", *machine, *ONE_LAYER).stdout
