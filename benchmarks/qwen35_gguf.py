"""Writes a GGUF of Qwen3.5's shapes with random weights, which Tandem and ik_llama.cpp both load."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from random_gguf import Tensor, constant, matrix, write_gguf
from tandem_runs import Json

KIND = "Q4_K"
# Each block of random Q4_K has a large mean, which amplifies what all tokens have in common. At full size, the blocks'
# outputs would send them all to the same experts.
OUTPUT_GAIN = 0.003
INTEGER_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "full_attention_interval": "full_attention_interval",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def full_attention(block: str, config: Json) -> Iterator[Tensor]:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = (head * config[f"num_{heads}_heads"] for heads in ("attention", "key_value"))
    for name, rows in (("q", 2 * queries), ("k", keys), ("v", keys)):
        yield matrix(f"{block}attn_{name}", hidden, rows, kind=KIND)
    yield from (constant(f"{block}attn_{name}_norm", head) for name in "qk")
    yield matrix(block + "attn_output", queries, hidden, kind=KIND, gain=OUTPUT_GAIN)


def linear_attention(block: str, config: Json) -> Iterator[Tensor]:
    hidden, head, heads = config["hidden_size"], config["linear_key_head_dim"], config["linear_num_value_heads"]
    channels = head * (heads + 2 * config["linear_num_key_heads"])
    for name, rows in (("attn_qkv", channels), ("attn_gate", heads * head), ("ssm_beta", heads), ("ssm_alpha", heads)):
        yield matrix(block + name, hidden, rows, kind=KIND)
    yield matrix(block + "ssm_conv1d", config["linear_conv_kernel_dim"], channels, kind="F32")
    yield constant(block + "ssm_dt", heads, 0, suffix="bias")
    yield Tensor(block + "ssm_a", (heads,), "F32", given=np.full(heads, -0.1, np.float32).view(np.uint8))
    yield constant(block + "ssm_norm", head)
    yield matrix(block + "ssm_out", heads * head, hidden, kind=KIND, gain=OUTPUT_GAIN)


def list_tensors(config: Json) -> Iterator[Tensor]:
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    yield matrix("token_embd", hidden, config["vocab_size"], kind=KIND, gain=math.sqrt(hidden))
    yield matrix("output", hidden, config["vocab_size"], kind="Q6_K")
    yield constant("output_norm", hidden)
    for layer in range(config["num_hidden_layers"]):
        block = f"blk.{layer}."
        yield from (constant(f"{block}{name}_norm", hidden) for name in ("attn", "post_attention"))
        yield from (linear_attention if (layer + 1) % config["full_attention_interval"] else full_attention)(
            block, config
        )
        yield matrix(block + "ffn_gate_inp", hidden, experts, kind="F32")
        yield matrix(block + "ffn_gate_inp_shexp", hidden, kind="F32")
        for part, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
            gain = OUTPUT_GAIN if part == "down" else 1
            yield matrix(f"{block}ffn_{part}_exps", *shape, experts, kind=KIND, gain=gain)
            yield matrix(f"{block}ffn_{part}_shexp", *shape, kind=KIND, gain=gain)


def write_qwen35(config: Json, path: Path) -> None:
    """`config` is the text model's."""
    rope = config["rope_parameters"]
    keys = {key: config[source] for key, source in INTEGER_KEYS.items()} | {
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.dimension_count": int(config["head_dim"] * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "rope.freq_base": float(rope["rope_theta"]),
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
    }
    write_gguf(path, "qwen35moe", keys, list_tensors(config))
