"""Qwen3.5 and Qwen3-Next agree with transformers, in each format and each way that their files are written."""

import copy
from dataclasses import replace

import pytest
import transformers

from support.gguf_checkpoints import converted_in_f32, rewritten
from support.hybrid_checkpoints import as_published
from support.server import complaint
from support.setups import AMX, AVX2, AVX512, AVX512_BF16, CPU, GPU, REFERENCE, gpu_with
from support.workloads import CROWD, DECODE, PREFILL, Job, assert_serves_as


@pytest.mark.parametrize(
    "setup", [s.param() for s in (AVX2.chunked(133), AVX512, AVX512_BF16, AMX, gpu_with(5), GPU.chunked(37))]
)
def test_prefill_decode_and_a_crowd(subjects, setup):
    subject = subjects("qwen35")
    assert_serves_as(subject, subject.folder, setup=setup, batches=(PREFILL, DECODE, CROWD))


def test_steps_that_are_shorter_than_the_convolution(subjects):
    subject = subjects("qwen35")
    assert_serves_as(subject, subject.folder, setup=REFERENCE.chunked(2), batches=([Job(36, 3, seed=0)],))


# Three ranks divide neither the key heads nor the value heads evenly.
@pytest.mark.parametrize("setup", [s.param() for s in (AVX2, AVX2.in_ranks(3), AMX, GPU, gpu_with(5).in_ranks(3))])
@pytest.mark.parametrize("name", ["qwen35-dense", "qwen35-nvfp4", "qwen35-gguf", "qwen3-next-fp8"])
def test_variant(subjects, name, setup):
    if name == "qwen35-dense" and setup == gpu_with(5).in_ranks(3):  # it has no experts to place
        setup = GPU.in_ranks(3)
    assert_serves_as(subjects(name), subjects(name).folder, setup=setup)


@pytest.mark.parametrize("name", ["qwen35", "qwen35-dense"])
def test_as_published(subjects, tmp_path, name):
    folder = as_published(subjects(name).checkpoint).write(tmp_path, shards=2)
    log = assert_serves_as(subjects(name), folder, "--kt-weight-path", folder, "--kt-method", "BF16")
    assert "Skipping 1 vision tensors" in log
    assert "Skipping 2 draft" in log


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen35", {"fuse_gate_up_exps": True}), ("qwen35-dense", {}), ("qwen3-next", {})],
    ids=["qwen35", "qwen35-dense", "qwen3-next"],
)
def test_from_llama_cpps_converter(subjects, tmp_path, name, options):
    checkpoint = subjects(name).checkpoint
    file = converted_in_f32(checkpoint if name == "qwen3-next" else as_published(checkpoint), tmp_path, **options)
    assert "Skipping 2 draft" in assert_serves_as(subjects(name), file, setup=CPU.in_ranks(2))


def test_an_older_gguf_gives_only_the_rhythm_of_its_layers(subjects, tmp_path):
    subject = subjects("qwen35")
    keys = {"qwen35moe.attention.recurrent_layers": None, "qwen35moe.full_attention_interval": 2}

    def squeezed(name, data):  # as llama-quantize leaves the shared expert's gate
        return [(name, data.squeeze())]

    file = rewritten(converted_in_f32(subject.checkpoint, tmp_path), tmp_path / "older.gguf", keys, squeezed)
    assert_serves_as(subject, file)


@pytest.mark.parametrize("name", ["qwen35", "qwen3-next"])
def test_the_text_model_from_save_pretrained(subjects, tmp_path, name):
    subjects(name).oracle.model.save_pretrained(tmp_path)
    assert_serves_as(subjects(name), tmp_path, "--tokenizer-path", subjects(name).folder)


def test_the_whole_model_from_save_pretrained(subjects, tmp_path):
    subject = subjects("qwen35")
    text = subject.oracle.model
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3_5MoeConfig(text_config=copy.deepcopy(text.config), vision_config=vision)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    assert_serves_as(subject, tmp_path, "--tokenizer-path", subject.folder)


@pytest.mark.parametrize(
    "keys",
    [
        {"layer_types": ["linear_attention", "sliding_attention", "linear_attention"]},
        {"layer_types": ["linear_attention"]},
        {"attn_output_gate": False},
        {"output_gate_type": "sigmoid"},
        {"linear_key_head_dim": 64},
        {"linear_num_key_heads": 3},
        {"norm_topk_prob": False},
    ],
    ids=str,
)
def test_settings_that_would_change_the_maths_are_refused(subjects, tmp_path, keys):
    checkpoint = subjects("qwen35").checkpoint
    assert next(iter(keys)) in complaint(replace(checkpoint, config=checkpoint.config | keys).write(tmp_path))
