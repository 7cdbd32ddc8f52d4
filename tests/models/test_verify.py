"""`tandem verify` passes a sound build, and names the place of a planted fault."""

import json

import pytest

from support.server import run
from support.setups import CPU, GPU, gpu_with

SETUPS = [CPU, CPU.in_ranks(2), GPU, gpu_with(2), gpu_with(2).in_ranks(2)]


def verify(subject, setup, *flags):
    limits = ("--max-total-tokens", 2048, "--max-running-requests", 1)
    return run("verify", "--model", subject.folder, *subject.flags, *setup.flags, *limits, *flags)


@pytest.mark.parametrize("setup", [setup.param() for setup in SETUPS])
@pytest.mark.parametrize(
    "name", ["v4", "v32-amxint4", "minimax-gguf", "glm-nvfp4", "llama", "qwen35", "flash-next", "glm-flash", "v41"]
)
def test_a_sound_build_passes(subjects, name, setup):
    result = verify(subjects(name), setup, "--json", "--chunked-prefill-size", 48)
    report = json.loads(result.stdout)
    assert (result.returncode, report["agrees"]) == (0, True), report
    config = subjects(name).checkpoint.config
    assert len(report["blocks"]) == 2 * config.get("text_config", config)["num_hidden_layers"]
    assert any(block["difference"] > 0 for block in report["blocks"]), "both sides ran the same code"


@pytest.mark.parametrize("setup", [setup.param() for setup in (CPU, CPU.in_ranks(2), gpu_with(2))])
@pytest.mark.parametrize(
    ("name", "tensors", "layer", "block"),
    [
        ("v4", "layers.2.attn.wo_b.", 2, "attention"),
        ("v4", "layers.2.ffn.experts.1", 2, "feed-forward"),
        ("qwen3", "model.layers.1.mlp.experts.3.down_proj", 1, "feed-forward"),
        ("qwen3", "model.layers.1.mlp.gate.", 1, "router"),
        ("minimax-gguf", "blk.1.attn_q.", 1, "attention"),
        ("qwen35", "model.layers.2.linear_attn.conv1d", 2, "attention"),
        ("flash-next", "model.layers.2.ple.value_proj", 2, "attention"),
        ("glm-flash", "model.layers.2.self_attn.f_b_proj", 2, "attention"),
        ("v41", "layers.4.attn.wo_b.weight", 4, "attention"),
        ("llama", "lm_head", None, "head"),
    ],
)
def test_a_planted_fault_is_named_and_stays_in_its_layer(subjects, setup, name, tensors, layer, block):
    result = verify(subjects(name), setup, "--json", "--plant-fault", tensors)
    report = json.loads(result.stdout)
    assert (result.returncode, report["agrees"]) == (1, False)
    assert (report["first_difference"]["layer"], report["first_difference"]["block"]) == (layer, block)
    assert {each["layer"] for each in report["blocks"] if each["difference"] > 0.15} <= {layer}


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(2).param()])
@pytest.mark.parametrize(
    ("name", "tensors", "block"),
    [
        ("llama", "model.layers.1.self_attn.o_proj", "attention"),
        ("llama", "model.layers.1.mlp.down_proj", "feed-forward"),
        ("qwen3", "model.layers.1.mlp.experts.", "feed-forward"),
    ],
)
def test_a_few_lost_rows_of_float_weights_are_found(subjects, setup, name, tensors, block):
    result = verify(subjects(name), setup, "--json", "--plant-fault", tensors, "--plant-bytes", 512)
    report = json.loads(result.stdout)
    assert (report["first_difference"]["layer"], report["first_difference"]["block"]) == (1, block)
    assert max(each["difference"] for each in report["blocks"]) < 0.25, "that is no subtle fault"


def test_the_text_ends_with_the_verdict(subjects):
    assert verify(subjects("llama"), CPU).stdout.endswith("Every layer agrees with the reference.\n")
    faulty = verify(subjects("llama"), CPU, "--plant-fault", "model.layers.1.mlp.up_proj")
    assert "The first difference is in layer 1's feed-forward" in faulty.stdout


def test_a_fault_that_names_nothing_is_refused(subjects):
    result = verify(subjects("llama"), CPU, "--plant-fault", "nothing")
    assert (result.returncode, result.stdout) == (1, "")
    assert "no tensor" in result.stderr
