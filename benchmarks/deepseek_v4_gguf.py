"""Writes a GGUF of DeepSeek-V4's shapes with random weights, for ik_llama.cpp.

Routed experts are MXFP4, byte for byte as large as Tandem's. Other matrices are Q8_0, the peer's nearest to FP8.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from random_gguf import Tensor, constant, matrix, write_gguf
from tandem_runs import Json


def stream_mixer(name: str, config: Json, outputs: int, scales: int) -> Iterator[Tensor]:
    yield matrix(f"{name}_fn", config["hc_mult"] * config["hidden_size"], outputs, kind="F32")
    yield constant(f"{name}_base", outputs, 0)
    yield constant(f"{name}_scale", scales, 0.3)


def compressor(name: str, hidden: int, width: int, ratio: int) -> Iterator[Tensor]:
    channels = 2 * width if ratio == 4 else width
    yield from (matrix(f"{name}_{part}", hidden, channels) for part in ("kv", "gate"))
    yield matrix(f"{name}_ape", channels, ratio, kind="F32")
    yield constant(f"{name}_norm", width)


def attention(block: str, config: Json, ratio: int) -> Iterator[Tensor]:
    hidden, heads, head, rank = (config[k] for k in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank"))
    latent = config["o_groups"] * config["o_lora_rank"]
    for name, width in (("attn_norm", hidden), ("attn_q_a_norm", rank), ("attn_kv_a_norm", head)):
        yield constant(block + name, width)
    yield constant(block + "attn_sinks", heads, 0)
    yield matrix(block + "attn_q_a", hidden, rank)
    yield matrix(block + "attn_q_b", rank, heads * head)
    yield matrix(block + "attn_kv", hidden, head)
    yield matrix(block + "attn_output_a", heads * head // config["o_groups"], latent)
    # Attention's output is much the same for all tokens. At full size it would send them all to the same experts.
    yield matrix(block + "attn_output_b", latent, hidden, gain=0.3)
    if ratio > 0:
        yield from compressor(block + "attn_compressor", hidden, head, ratio)
    if ratio == 4:
        yield from compressor(block + "indexer_compressor", hidden, config["index_head_dim"], ratio)
        yield matrix(block + "indexer.proj", hidden, config["index_n_heads"])
        yield matrix(block + "indexer.attn_q_b", rank, config["index_n_heads"] * config["index_head_dim"])


def feed_forward(block: str, config: Json, layer: int) -> Iterator[Tensor]:
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["n_routed_experts"]
    yield constant(block + "ffn_norm", hidden)
    yield matrix(block + "ffn_gate_inp", hidden, experts, kind="F32")
    for part, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
        yield matrix(f"{block}ffn_{part}_exps", *shape, experts, kind="MXFP4")
        yield matrix(f"{block}ffn_{part}_shexp", *shape)
    if layer >= config["num_hash_layers"]:
        yield constant(block + "exp_probs_b", experts, 0, suffix="bias")
        return
    shape = (config["num_experts_per_tok"], config["vocab_size"])
    picks = np.random.default_rng(layer).random((shape[1], experts), np.float32).argpartition(shape[0])[:, : shape[0]]
    table = np.ascontiguousarray(picks, np.int32).reshape(-1).view(np.uint8)
    yield Tensor(block + "ffn_gate_tid2eid.weight", shape, "I32", given=table)


def list_tensors(config: Json) -> Iterator[Tensor]:
    hidden, streams = config["hidden_size"], config["hc_mult"]
    yield matrix("token_embd", hidden, config["vocab_size"], gain=math.sqrt(hidden))
    yield matrix("output", hidden, config["vocab_size"])
    yield constant("output_norm", hidden)
    yield from stream_mixer("output_hc", config, streams, 1)
    for layer in range(config["num_hidden_layers"]):
        block = f"blk.{layer}."
        for name in ("hc_attn", "hc_ffn"):
            yield from stream_mixer(block + name, config, streams * (streams + 2), 3)
        yield from attention(block, config, config["compress_ratios"][layer])
        yield from feed_forward(block, config, layer)


INTEGER_KEYS = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "n_routed_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "n_shared_experts": "expert_shared_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "sliding_window": "attention.sliding_window",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "qk_rope_head_dim": "rope.dimension_count",
}
FLOAT_KEYS = {
    "routed_scaling_factor": "expert_weights_scale",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "hc_eps": "hyper_connection.epsilon",
    "rope_theta": "rope.freq_base",
}


def list_metadata(config: Json) -> Json:
    layers, yarn = config["num_hidden_layers"], config["rope_scaling"]
    sqrt_softplus = 4
    own: Json = {key: config[source] for source, key in INTEGER_KEYS.items()}
    own |= {key: float(config[source]) for source, key in FLOAT_KEYS.items()}
    own |= {f"swiglu_clamp_{part}": [float(config["swiglu_limit"])] * layers for part in ("exp", "shexp")}
    own |= {f"rope.scaling.yarn_{key}": float(yarn[key]) for key in ("beta_fast", "beta_slow")}
    own |= {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": float(yarn["factor"]),
        "rope.scaling.original_context_length": yarn["original_max_position_embeddings"],
        "attention.value_length": config["head_dim"],
        "attention.compress_ratios": config["compress_ratios"][:layers],
        "hash_layer_count": min(layers, config["num_hash_layers"]),
        "expert_weights_norm": True,
        "expert_gating_func": sqrt_softplus,
    }
    return own


def write_deepseek_v4(config: Json, path: Path) -> None:
    write_gguf(path, "deepseek4", list_metadata(config), list_tensors(config))
