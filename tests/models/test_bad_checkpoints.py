"""Bad input ends start-up within seconds, with one line that says what is wrong."""

import os
import re
import threading

import pytest
import torch

from support import gqa_checkpoints, v4_checkpoints
from support.checkpoint import shard_name, write_config
from support.server import complaint

SHARDS = 3
AMOUNT_OF_MEMORY = r"(\d[\d,.]*) (bytes|MB|GB|TB)"
UNITS = {"bytes": 1, "MB": 1e6, "GB": 1e9, "TB": 1e12}


@pytest.fixture
def v4():
    return v4_checkpoints.flash(n_routed_experts=8)


def amounts_in(line):
    return [float(number.replace(",", "")) * UNITS[unit] for number, unit in re.findall(AMOUNT_OF_MEMORY, line)]


def test_missing_shard(v4, tmp_path):
    (v4.write(tmp_path, SHARDS) / shard_name(1, SHARDS)).unlink()
    assert shard_name(1, SHARDS) in complaint(tmp_path)


def test_shard_cut_by_one_byte(v4, tmp_path):
    shard = v4.write(tmp_path, SHARDS) / shard_name(2, SHARDS)
    size = shard.stat().st_size
    os.truncate(shard, size - 1)
    line = complaint(tmp_path)
    assert all(fact in line for fact in (shard.name, str(size), str(size - 1))), line


def test_shard_cut_in_its_header(v4, tmp_path):
    shard = v4.write(tmp_path, SHARDS) / shard_name(0, SHARDS)
    os.truncate(shard, 100)
    assert shard.name in complaint(tmp_path)


def test_shard_that_is_being_overwritten(v4, tmp_path):
    shard = v4.write(tmp_path, SHARDS) / shard_name(1, SHARDS)
    ending, done = shard.read_bytes()[-8:], threading.Event()

    def keep_writing():
        with shard.open("r+b") as file:
            while not done.wait(0.0005):
                os.pwrite(file.fileno(), ending, shard.stat().st_size - len(ending))

    writer = threading.Thread(target=keep_writing)
    writer.start()
    try:
        assert f"{shard.name} changed" in complaint(tmp_path)
    finally:
        done.set()
        writer.join()


def test_missing_shard_of_the_expert_folder(v4, tmp_path):
    (v4.write(tmp_path / "experts", SHARDS) / shard_name(1, SHARDS)).unlink()
    line = complaint(v4.write(tmp_path / "model"), "--kt-weight-path", tmp_path / "experts")
    assert f"experts/{shard_name(1, SHARDS)}" in line


V4_TENSORS = [
    "head.weight",
    "layers.1.attn.compressor.ape",
    "layers.1.ffn.gate.tid2eid",
    "layers.2.attn.wo_a.scale",
    "layers.2.ffn.experts.7.w2.weight",
    "layers.2.ffn.experts.7.w3.scale",
]


@pytest.mark.parametrize("name", V4_TENSORS)
def test_missing_tensor(v4, tmp_path, name):
    del v4.tensors[name]
    assert name in complaint(v4.write(tmp_path, SHARDS))


@pytest.mark.parametrize("name", V4_TENSORS)
def test_wrong_shape_with_the_right_byte_count(v4, tmp_path, name):
    rows, columns = v4.tensors[name].shape
    v4.tensors[name] = v4.tensors[name].view(rows // 2, columns * 2)
    assert name in complaint(v4.write(tmp_path, SHARDS))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("head.weight", torch.int16),
        ("layers.1.attn.compressor.ape", torch.int32),
        ("layers.1.ffn.gate.tid2eid", torch.float64),
        ("layers.2.attn.wo_a.weight", torch.float8_e5m2),
        ("layers.2.ffn.experts.7.w2.weight", torch.float8_e5m2),
        ("layers.2.ffn.experts.7.w3.scale", torch.float8_e4m3fn),
    ],
    ids=str,
)
def test_wrong_type_with_the_right_byte_count(v4, tmp_path, name, dtype):
    v4.tensors[name] = v4.tensors[name].view(dtype)
    assert name in complaint(v4.write(tmp_path, SHARDS))


@pytest.mark.parametrize("expert", [-1, 8, 2**32])
def test_hash_table_names_an_expert_that_does_not_exist(v4, tmp_path, expert):
    v4.tensors["layers.1.ffn.gate.tid2eid"][-1, -1] = expert
    assert "layers.1.ffn.gate.tid2eid" in complaint(v4.write(tmp_path))


def test_tensor_that_the_model_would_ignore(tmp_path):
    checkpoint = gqa_checkpoints.llama()
    checkpoint.tensors["model.layers.1.self_attn.q_proj.bias"] = torch.ones(192, dtype=torch.bfloat16)
    assert "model.layers.1.self_attn.q_proj.bias" in complaint(checkpoint.write(tmp_path))


def test_config_disagrees_with_stacked_experts(tmp_path):
    checkpoint = gqa_checkpoints.granite_moe()
    checkpoint.config["intermediate_size"] //= 2
    assert "block_sparse_moe.input_linear.weight" in complaint(checkpoint.write(tmp_path))


def test_unknown_architecture(tmp_path):
    checkpoint = gqa_checkpoints.llama()
    checkpoint.config |= {"architectures": ["MambaForCausalLM"], "model_type": "mamba"}
    assert "MambaForCausalLM" in complaint(checkpoint.write(tmp_path))


@pytest.mark.parametrize(
    ("write", "key", "value"),
    [
        (gqa_checkpoints.llama, "attention_bias", True),
        (gqa_checkpoints.llama, "hidden_act", "gelu"),
        (gqa_checkpoints.llama, "rope_scaling", {"rope_type": "longrope", "factor": 4.0}),
        (gqa_checkpoints.olmoe, "clip_qkv", 8.0),
        (gqa_checkpoints.qwen3_moe, "use_sliding_window", True),
    ],
)
def test_setting_that_would_change_the_maths_is_refused(tmp_path, write, key, value):
    assert key in complaint(write(**{key: value}).write(tmp_path))


@pytest.mark.parametrize("method", ["FP8", "BF16", "AMXINT4"])
def test_method_that_contradicts_the_files(v4, tmp_path, method):
    line = complaint(v4.write(tmp_path), "--kt-weight-path", tmp_path, "--kt-method", method)
    assert all(fact in line for fact in ("--kt-method", method, "MXFP4")), line


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_model_that_cannot_fit(tmp_path, device):
    # The dense weights must fit the GPU, or it is they that are refused.
    layers, hidden, width = 20, 4096, 32768
    sizes = {"num_hidden_layers": layers, "compress_ratios": [0] * layers, "n_routed_experts": 1024}
    config = v4_checkpoints.FLASH_CONFIG | sizes | {"hidden_size": hidden, "moe_intermediate_size": width}
    expert_bytes = layers * config["n_routed_experts"] * 3 * hidden * width * 17 / 32
    line = complaint(write_config(tmp_path, config), "--load-format", "dummy", "--device", device)
    amounts = amounts_in(line)
    assert len(amounts) >= 2, line
    assert max(amounts) == pytest.approx(expert_bytes, rel=0.05), line
    assert min(amounts) < expert_bytes / 2, line
