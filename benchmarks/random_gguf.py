"""Writes large GGUF files of random weights quickly."""

import math
import os
import struct
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tandem_runs import Json

Bytes = NDArray[np.uint8]

ALIGNMENT = 32
STOCK_VALUES = 1 << 24  # a large tensor repeats this many, from varying places


class Kind(NamedTuple):
    number: int
    block_values: int
    block_bytes: int
    deviation: float = 1  # of a block of random bytes whose factors are 1
    factors: tuple[int, ...] = ()  # the offsets of its FP16 factors


PLAIN_KINDS = {"F32": Kind(0, 32, 128), "I32": Kind(26, 32, 128)}
QUANTISED_KINDS = {
    "Q4_0": Kind(2, 32, 18, 4.64, (0,)),
    "Q4_1": Kind(3, 32, 20, 9.68, (0, 2)),
    "Q5_0": Kind(6, 32, 22, 9.24, (0,)),
    "Q5_1": Kind(7, 32, 24, 18.9, (0, 2)),
    "Q8_0": Kind(8, 32, 34, 73.7, (0,)),
    "Q2_K": Kind(10, 256, 84, 13.5, (80, 82)),
    "Q3_K": Kind(11, 256, 110, 43.3, (108,)),
    "Q4_K": Kind(12, 256, 144, 301, (0, 2)),
    "Q5_K": Kind(13, 256, 176, 635, (0, 2)),
    "Q6_K": Kind(14, 256, 210, 1360, (208,)),
    "IQ1_S": Kind(19, 256, 50, 7.18, (0,)),
    "IQ1_M": Kind(29, 256, 56, 7.19),
    "IQ2_XXS": Kind(16, 256, 66, 53.1, (0,)),
    "IQ2_XS": Kind(17, 256, 74, 55.9, (0,)),
    "IQ2_S": Kind(22, 256, 82, 56.5, (0,)),
    "IQ3_XXS": Kind(18, 256, 98, 143, (0,)),
    "IQ3_S": Kind(21, 256, 110, 140, (0,)),
    "IQ4_NL": Kind(20, 32, 18, 67.7, (0,)),
    "IQ4_XS": Kind(23, 256, 136, 1240, (0,)),
    "MXFP4": Kind(39, 32, 17, 2.93),
}
KINDS = PLAIN_KINDS | QUANTISED_KINDS


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # innermost first
    kind: str
    deviation: float = 0  # of random values
    given: Bytes | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * KINDS[self.kind].block_bytes // KINDS[self.kind].block_values


def matrix(name: str, *shape: int, kind: str = "Q8_0", gain: float = 1) -> Tensor:
    return Tensor(f"{name}.weight", shape, kind, gain / math.sqrt(shape[0]))


def constant(name: str, count: int, value: float = 1, suffix: str = "weight") -> Tensor:
    return Tensor(f"{name}.{suffix}", (count,), "F32", given=np.full(count, value, np.float32).view(np.uint8))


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
def stock(name: str, deviation: float) -> Bytes:
    """Random values in that format, as [blocks, bytes]."""
    kind = KINDS[name]
    random = np.random.default_rng(kind.number)
    count = STOCK_VALUES // kind.block_values
    if name == "F32":
        return (random.standard_normal((count // 16, 32), np.float32) * np.float32(deviation)).view(np.uint8)
    blocks = random.integers(0, 256, (count, kind.block_bytes), np.uint8)
    # Factors of both signs leave no mean, which would send all tokens to the same experts.
    factors = (random.choice([-1, 1], (count, 1)) * deviation / kind.deviation).astype(np.float16)
    for offset in kind.factors:
        blocks[:, offset : offset + 2] = factors.view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = 127 + round(math.log2(deviation / kind.deviation))
    if name == "IQ1_M":  # its factor is the top nibbles of four words
        nibbles = factors.view(np.uint16) >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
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


def write_gguf(path: Path, architecture: str, own_keys: Json, listed: Iterable[Tensor]) -> None:
    tensors = list(listed)
    metadata = {"general.architecture": architecture, "tokenizer.ggml.model": "no_vocab"}
    metadata |= {f"{architecture}.{key}": value for key, value in own_keys.items()}
    header = bytearray(struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata)))
    for key, value in metadata.items():
        header += encode(key) + encode(VALUE_TYPES[type(value)]) + encode(value)
    offsets = [0]
    for tensor in tensors:
        header += encode(tensor.name) + encode(len(tensor.shape)) + np.array(tensor.shape, "<u8").tobytes()
        header += struct.pack("<IQ", KINDS[tensor.kind].number, offsets[-1])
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
