"""Writes a GGUF of MiniMax-M2's shapes with random weights, which Tandem and ik_llama.cpp both load."""

import math
from collections.abc import Iterator
from pathlib import Path

from random_gguf import Tensor, constant, matrix, write_gguf
from tandem_runs import Json

INTEGER_KEYS = {
    "vocab_size": "vocab_size",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "rope.dimension_count": "rotary_dim",
}
SIGMOID = 2


def list_tensors(config: Json, kind: str) -> Iterator[Tensor]:
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_local_experts"]
    queries, keys = (config["head_dim"] * config[f"num_{heads}_heads"] for heads in ("attention", "key_value"))
    yield matrix("token_embd", hidden, config["vocab_size"], kind="Q4_K", gain=math.sqrt(hidden))
    yield matrix("output", hidden, config["vocab_size"], kind="Q6_K")
    yield constant("output_norm", hidden)
    for block in (f"blk.{layer}." for layer in range(config["num_hidden_layers"])):
        for name, count in (("attn", hidden), ("attn_q", queries), ("attn_k", keys), ("ffn", hidden)):
            yield constant(f"{block}{name}_norm", count)
        for name, rows in (("q", queries), ("k", keys), ("v", keys)):
            yield matrix(f"{block}attn_{name}", hidden, rows, kind="Q4_K")
        yield matrix(block + "attn_output", queries, hidden, kind="Q4_K", gain=0.3)
        yield matrix(block + "ffn_gate_inp", hidden, experts, kind="F32")
        yield constant(block + "exp_probs_b", experts, 0, suffix="bias")
        for part, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
            yield matrix(f"{block}ffn_{part}_exps", *shape, experts, kind=kind)


def write_minimax(config: Json, path: Path, expert_kind: str = "Q4_K") -> None:
    keys = {key: config[source] for key, source in INTEGER_KEYS.items()} | {"expert_gating_func": SIGMOID}
    keys |= {"rope.freq_base": float(config["rope_theta"]), "attention.layer_norm_rms_epsilon": config["rms_norm_eps"]}
    write_gguf(path, "minimax-m2", keys, list_tensors(config, expert_kind))
