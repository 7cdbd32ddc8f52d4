"""Writes a GGUF of DeepSeek-V4's shapes with random weights, for ik_llama.cpp.

Routed experts are MXFP4, byte for byte as large as Tandem's. Other matrices are Q8_0, the peer's nearest to FP8.
"""

import math
import os
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tandem_runs import Json

Bytes = NDArray[np.uint8]

ALIGNMENT = 32
STOCK_VALUES = 1 << 24  # a large tensor repeats this many, from varying places


class Kind(IntEnum):
    F32 = 0
    Q8_0 = 8
    I32 = 26
    MXFP4 = 39


BYTES_PER_32_VALUES = {Kind.F32: 128, Kind.Q8_0: 34, Kind.I32: 128, Kind.MXFP4: 17}


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # innermost first
    kind: Kind
    deviation: float = 0  # of random values
    given: Bytes | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * BYTES_PER_32_VALUES[self.kind] // 32


def matrix(name: str, *shape: int, kind: Kind = Kind.Q8_0, gain: float = 1) -> Tensor:
    return Tensor(f"{name}.weight", shape, kind, gain / math.sqrt(shape[0]))


def constant(name: str, count: int, value: float = 1, suffix: str = "weight") -> Tensor:
    return Tensor(f"{name}.{suffix}", (count,), Kind.F32, given=np.full(count, value, np.float32).view(np.uint8))


def stream_mixer(name: str, config: Json, outputs: int, scales: int) -> Iterator[Tensor]:
    yield matrix(f"{name}_fn", config["hc_mult"] * config["hidden_size"], outputs, kind=Kind.F32)
    yield constant(f"{name}_base", outputs, 0)
    yield constant(f"{name}_scale", scales, 0.3)


def compressor(name: str, hidden: int, width: int, ratio: int) -> Iterator[Tensor]:
    channels = 2 * width if ratio == 4 else width
    yield from (matrix(f"{name}_{part}", hidden, channels) for part in ("kv", "gate"))
    yield matrix(f"{name}_ape", channels, ratio, kind=Kind.F32)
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
    yield matrix(block + "ffn_gate_inp", hidden, experts, kind=Kind.F32)
    for part, shape in (("gate", (hidden, width)), ("up", (hidden, width)), ("down", (width, hidden))):
        yield matrix(f"{block}ffn_{part}_exps", *shape, experts, kind=Kind.MXFP4)
        yield matrix(f"{block}ffn_{part}_shexp", *shape)
    if layer >= config["num_hash_layers"]:
        yield constant(block + "exp_probs_b", experts, 0, suffix="bias")
        return
    shape = (config["num_experts_per_tok"], config["vocab_size"])
    picks = np.random.default_rng(layer).random((shape[1], experts), np.float32).argpartition(shape[0])[:, : shape[0]]
    table = np.ascontiguousarray(picks, np.int32).reshape(-1).view(np.uint8)
    yield Tensor(block + "ffn_gate_tid2eid.weight", shape, Kind.I32, given=table)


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
    general = {"general.architecture": "deepseek4", "tokenizer.ggml.model": "no_vocab"}
    return general | {f"deepseek4.{key}": value for key, value in own.items()}


VALUE_TYPES = {int: 4, float: 6, bool: 7, str: 8, list: 9}


def encode(value: object) -> bytes:
    match value:
        case str():
            return struct.pack("<Q", len(value.encode())) + value.encode()
        case list():
            return struct.pack("<IQ", VALUE_TYPES[type(value[0])], len(value)) + b"".join(map(encode, value))
        case bool():
            return bytes([value])
        case _:
            return struct.pack("<f" if isinstance(value, float) else "<I", value)


@cache
def stock(kind: Kind, deviation: float) -> Bytes:
    """Random values in that format, as [runs of 32, bytes]."""
    random = np.random.default_rng(kind)
    runs = STOCK_VALUES // 32
    if kind == Kind.F32:
        return (random.standard_normal((runs // 16, 32), np.float32) * np.float32(deviation)).view(np.uint8)
    blocks = random.integers(0, 256, (runs, BYTES_PER_32_VALUES[kind]), np.uint8)
    if kind == Kind.Q8_0:
        blocks[:, 2:][blocks[:, 2:] == 128] = 0  # -128 is no code, and would shift the mean
        blocks[:, :2] = np.array([deviation / 73.5], np.float16).view(np.uint8)
    else:
        blocks[:, 0] = 127 + round(math.log2(deviation / 2.93))  # uniform E2M1 codes deviate by that much
    return blocks


def fill(target: Bytes, tensor: Tensor, seed: int) -> None:
    if tensor.given is not None:
        target[:] = tensor.given
        return
    source = stock(tensor.kind, tensor.deviation)
    random = np.random.default_rng(seed)
    while target.size > 0:
        piece = source[random.integers(len(source)) :].reshape(-1)[: target.size]
        target[: piece.size] = piece
        target = target[piece.size :]


def write_gguf(config: Json, path: Path) -> None:
    tensors, metadata = list(list_tensors(config)), list_metadata(config)
    header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += encode(key) + encode(VALUE_TYPES[type(value)]) + encode(value)
    offsets = [0]
    for tensor in tensors:
        header += encode(tensor.name) + encode(len(tensor.shape)) + np.array(tensor.shape, "<u8").tobytes()
        header += struct.pack("<IQ", tensor.kind, offsets[-1])
        offsets.append(offsets[-1] + math.ceil(tensor.size / ALIGNMENT) * ALIGNMENT)
    header += bytes(-len(header) % ALIGNMENT)

    with path.open("wb") as file:
        file.write(header)
        file.flush()
        os.posix_fallocate(file.fileno(), len(header), offsets[-1])  # so that a full disk is an error, not a crash
    data = np.memmap(path, np.uint8, "r+", offset=len(header))
    with ThreadPoolExecutor() as pool:
        targets = [data[offset : offset + tensor.size] for offset, tensor in zip(offsets, tensors, strict=False)]
        list(pool.map(fill, targets, tensors, range(len(tensors))))
    data.flush()  # or the system would be writing it back during the measurements
