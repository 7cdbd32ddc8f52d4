"""A format that Tandem does not read, or files that do not belong together, are refused by name."""

import os
import struct
from dataclasses import replace

import pytest
import torch

from support import converted, gguf_checkpoints
from support.checkpoint import Checkpoint
from support.llama_cpp import gguf
from support.server import complaint

EXPERT = "model.layers.1.mlp.experts.3.down_proj"


def scheme(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_block_size"),
        (scheme(num_bits=8, type="int"), "int8"),
        (scheme(num_bits=4, type="int", symmetric=False), "asymmetric"),
    ],
)
def test_config(subjects, tmp_path, section, named):
    own = subjects("glm-air").checkpoint
    assert named in complaint(Checkpoint(own.config | {"quantization_config": section}, own.tensors).write(tmp_path))


@pytest.mark.parametrize(
    ("name", "ending", "tensor", "named"),
    [
        ("kimi-int4", "weight_zero_point", torch.zeros(32, 8, dtype=torch.int32), "asymmetric"),
        ("kimi-int4", "weight_g_idx", torch.zeros(256, dtype=torch.int32), "reordered"),
        ("kimi-int4", "weight_packed", torch.zeros(256, 64, dtype=torch.int32), "8-bit integers"),
        ("glm", "weight_scale", torch.zeros(256, 8, dtype=torch.uint8), "MXFP8"),
        ("glm", "weight", torch.zeros(256, 256, dtype=torch.float8_e5m2), "F8_E5M2"),
        ("glm-nvfp4", "weight_scale_2", torch.ones(2), "weight_scale_2"),
        ("glm-nvfp4", "pre_quant_scale", torch.ones(304), "pre_quant_scale"),
        ("glm-nvfp4-packed", "weight_global_scale", torch.zeros(1), "infinity"),
    ],
)
def test_tensor(subjects, tmp_path, name, ending, tensor, named):
    own = subjects(name).checkpoint
    line = complaint(replace(own, tensors=own.tensors | {f"{EXPERT}.{ending}": tensor}).write(tmp_path))
    assert named in line
    assert EXPERT in line


@pytest.mark.parametrize(("method", "named"), [("MOE_INT4", "MOE_INT4"), ("AMXINT8", "pass --kt-method AMXINT4")])
def test_method_of_a_converted_directory(subjects, method, named):
    folder = subjects("v32-amxint4").folder
    assert named in complaint(folder, "--kt-weight-path", folder / converted.FOLDER, "--kt-method", method)


def test_converted_directory_that_lacks_a_part(subjects, tmp_path):
    own = subjects("v3-amxint8").checkpoint
    replace(own, files={name: data for name, data in own.files.items() if "_numa_3" not in name}).write(tmp_path)
    assert "3 part(s)" in complaint(tmp_path, "--kt-weight-path", tmp_path / converted.FOLDER, "--kt-method", "AMXINT8")


def test_experts_of_another_model(subjects):
    experts = subjects("minimax-gguf").folder
    assert "ffn_gate_exps" in complaint(subjects("minimax").folder, "--kt-weight-path", experts)


def test_one_small_model_has_every_gguf_type(subjects):
    files = subjects("v32-gguf").folder.rglob("*.gguf")
    types = {tensor.tensor_type.name for file in files for tensor in gguf.GGUFReader(file).tensors}
    assert types == {"F32", *gguf_checkpoints.EVERY_TYPE.split()}


@pytest.fixture
def parts(subjects, tmp_path):
    return sorted(subjects("v32-gguf").checkpoint.write(tmp_path).rglob("*.gguf"))


def test_missing_gguf_part(parts):
    parts[1].unlink()
    assert parts[1].name in complaint(parts[0])


def test_gguf_part_cut_short(parts):
    os.truncate(parts[2], parts[2].stat().st_size - 40)
    assert parts[2].name in complaint(parts[0])


def test_gguf_part_under_another_name(parts):
    assert "part 2 of" in complaint(parts[1].rename(parts[1].with_name("model.gguf")))


def test_folder_with_two_gguf_models(parts):
    os.link(parts[0], parts[0].with_name("other.gguf"))
    assert "2 GGUF models" in complaint(parts[0].parent)


@pytest.mark.parametrize(("number", "named"), [(35, "TQ2_0"), (139, "ik_llama.cpp")])
def test_gguf_type(subjects, tmp_path, number, named):
    [file] = subjects("glm-gguf").checkpoint.write(tmp_path).rglob("*.gguf")
    content, name = bytearray(file.read_bytes()), b"blk.1.ffn_up_exps.weight"
    struct.pack_into("<I", content, content.index(name) + len(name) + 4 + 3 * 8, number)
    file.write_bytes(content)
    assert named in complaint(file)
