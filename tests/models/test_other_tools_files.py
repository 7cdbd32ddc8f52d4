"""Files as other people's converters and exporters write them agree with transformers."""

import json
from dataclasses import replace

import pytest
import torch

from support.gguf_checkpoints import converted_in_f32, rewritten
from support.oracle import Oracle
from support.quantisers import as_modelopt_fp8_rows, with_nvfp4_experts
from support.server import complaint
from support.setups import CPU, gpu_with
from support.workloads import PREFILL, check


def assert_serves_as(subject, model, *flags, setup=CPU):
    with setup.serve(model, *flags) as server:
        check(server, subject, setup.rounding, PREFILL)


def only_gguf_in(folder):
    [file] = folder.rglob("*.gguf")
    return file


def test_v4_gguf_that_announces_a_draft_block_which_it_lacks(subjects, tmp_path):
    """As antirez's converter writes it: block_count leaves the draft out."""
    subject = subjects("v4-gguf")
    file = rewritten(only_gguf_in(subject.folder), tmp_path / "model.gguf", {"deepseek4.nextn_predict_layers": 1})
    assert_serves_as(subject, file)


def test_latent_attention_in_two_dimensions(subjects, tmp_path):
    """As ik_llama.cpp's converter writes it: heads are folded into rows, and the unsplit matrix is there too."""

    def fold_heads(name, data):
        if name.endswith("attn_k_b.weight"):
            yield name.replace("k_b", "kv_b"), data[0]
        yield name, data.reshape(-1, data.shape[-1]) if name.endswith(("attn_k_b.weight", "attn_v_b.weight")) else data

    subject = subjects("kimi-gguf")
    lengths = {"key_length": 192, "value_length": 128, "key_length_mla": None, "value_length_mla": None}
    keys = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    assert_serves_as(subject, rewritten(only_gguf_in(subject.folder), tmp_path / "model.gguf", keys, fold_heads))


def test_rope_freqs(subjects, tmp_path):
    subject = subjects("llama3-rope")
    file = converted_in_f32(subject.checkpoint, tmp_path)
    assert b"rope_freqs.weight" in file.read_bytes()
    assert_serves_as(subject, file)


@pytest.mark.parametrize("setup", [CPU.in_ranks(2).param(), gpu_with(5).param()])
def test_fused_projections(subjects, tmp_path, setup):
    subject = subjects("glm-air")
    file = converted_in_f32(subject.checkpoint, tmp_path, fuse_qkv=True, fuse_gate_up_exps=True)
    assert all(name in file.read_bytes() for name in (b"attn_qkv.weight", b"attn_qkv.bias", b"ffn_gate_up_exps"))
    assert_serves_as(subject, file, setup=setup)


def test_v4_config_as_transformers_saves_it(subjects, tmp_path):
    """It nests rope_parameters, and lists layer types in place of ratios."""
    subject = subjects("v4")
    saved = json.loads(subject.oracle.model.config.to_json_string())
    assert set(saved["rope_parameters"]) == {"main", "compress"}
    assert "rope_scaling" not in saved
    assert_serves_as(subject, replace(subject.checkpoint, config=saved).write(tmp_path))


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(11).param()])
def test_modelopt_mixed_precision(subjects, tmp_path, setup):
    subject = subjects("v4")
    folder = with_nvfp4_experts(subject.checkpoint).write(tmp_path)
    assert_serves_as(subject, folder, "--quantization", "modelopt_fp4", setup=setup)


def test_modelopt_w4a16_nvfp4(subjects, tmp_path):
    """NVFP4 without scales for the activations."""
    subject = subjects("glm-nvfp4")
    tensors = {name: tensor for name, tensor in subject.checkpoint.tensors.items() if "input_scale" not in name}
    files = {name: text.replace(b'"NVFP4"', b'"W4A16_NVFP4"') for name, text in subject.checkpoint.files.items()}
    assert files != subject.checkpoint.files
    assert_serves_as(subject, replace(subject.checkpoint, tensors=tensors, files=files).write(tmp_path))


def test_modelopt_fp8_per_channel(subjects, tmp_path):
    subject = subjects("glm")
    assert_serves_as(subject, as_modelopt_fp8_rows(subject.checkpoint).write(tmp_path))


def test_a_head_of_its_own_wins_over_the_tie(subjects, tmp_path):
    subject = subjects("llama")
    folder = replace(subject.checkpoint, config=subject.checkpoint.config | {"tie_word_embeddings": True}).write(
        tmp_path
    )
    assert torch.equal(Oracle.of_folder(folder).model.lm_head.weight, subject.oracle.model.lm_head.weight)
    assert_serves_as(subject, folder)


@pytest.mark.parametrize("name", ["llama", "glm-air"])
def test_config_that_counts_too_few_layers(subjects, tmp_path, name):
    """In GLM, the last layer then has the number of the draft."""
    own = subjects(name).checkpoint
    line = complaint(replace(own, config=own.config | {"num_hidden_layers": 1}).write(tmp_path))
    assert "model.layers.1." in line
    assert "--json-model-override-args" in line


def test_gguf_that_counts_too_few_blocks(subjects, tmp_path):
    file = rewritten(only_gguf_in(subjects("v4-gguf").folder), tmp_path / "model.gguf", {"deepseek4.block_count": 2})
    assert "blk.2." in complaint(file)
