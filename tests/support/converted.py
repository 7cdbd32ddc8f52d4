"""Routed experts as kt-kernel's converter writes them: AMXINT4 and AMXINT8."""

import re
from dataclasses import replace
from functools import cache

import safetensors.torch
import torch

from support.checkpoint import Checkpoint
from support.quantisers import ROUTED

FOLDER = "converted"
STRIPE = 3584


@cache
def _tiled_order(rows: int, columns: int, bits: int) -> torch.Tensor:
    """The indices of a matrix's codes, in their order on disk. Of a byte's two, the low nibble comes first."""
    size = 128 if bits == 4 else 64
    order = []
    for band in torch.arange(rows * columns).view(rows, columns).split(size):
        for stripe in band.split(STRIPE, dim=1):
            # Tile row, half, row in the half; tile column, nibble, line, byte in the word.
            parts = stripe.reshape(-1, 2, 16, stripe.shape[1] // size, size // 64, 16, 4)
            order.append(parts.permute(0, 3, 1, 5, 2, 6, 4).flatten())
    return torch.cat(order)


def _convert(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Bytes, scales and values."""
    scales = weight.abs().amax(1, keepdim=True) / (127 if bits == 8 else 112)
    step = scales * (1 if bits == 8 else 16)
    codes = (weight * (1 / scales)).round().to(torch.int8)
    if bits == 4:  # rounded a second time
        codes = codes.sign() * ((codes.abs() + 8) // 16)
    tiled = codes.flatten()[_tiled_order(*weight.shape, bits)]
    return tiled if bits == 8 else tiled[::2] & 15 | tiled[1::2] << 4, scales.flatten(), codes * step


def with_converted_experts(checkpoint: Checkpoint, bits: int, parts: int, merged: bool = True) -> Checkpoint:
    """They are the negatives of the model's own, so that one taken from the wrong place shows."""
    tensors, files, exact = {}, {}, {}
    for name, weight in checkpoint.weights().items():
        if not re.search(ROUTED, name):
            continue
        _, _, layer, _, _, expert, module, _ = name.split(".")
        projection = module.removesuffix("_proj")
        cut = 1 if projection == "down" else 0
        pieces = [_convert(-piece, bits) for piece in weight.chunk(parts, cut)]
        exact[name] = torch.cat([values for _, _, values in pieces], cut)
        for part, (codes, scales, _) in enumerate(pieces):
            prefix = f"blk.{layer}.ffn_{projection}_exps.{expert}.numa.{part}"
            tensors |= {prefix + ".weight": codes, prefix + ".scale": scales}
            for kind, content in (("quant", codes), ("scale", scales)):
                file = f"_layer_{layer}/_numa_{part}/INT{bits}_{projection}_{expert}_{content.nbytes}Byte_{kind}_.kt"
                files[f"{FOLDER}/{file}"] = content.numpy().tobytes()
    if merged:
        files = {f"{FOLDER}/model.safetensors": safetensors.torch.save(tensors)}
    return replace(checkpoint, exact=exact, files=files, experts=(FOLDER, f"AMXINT{bits}"), integer_weights=ROUTED)
