"""Decoding and rounding, written from the definitions of the formats."""

import torch

from support.random_weights import E2M1_VALUES, MXFP4_GROUP, spread_block_scales

Tensors = dict[str, torch.Tensor]

_NIBBLE_VALUES = torch.cat([E2M1_VALUES, -E2M1_VALUES])
_BYTE_VALUES = torch.stack([_NIBBLE_VALUES.repeat(16), _NIBBLE_VALUES.repeat_interleave(16)], dim=1)  # low, high


def dequantised(tensors: Tensors) -> Tensors:
    """FP32 weights under the same names, with their scales folded in."""
    scales = {name.rpartition(".")[0]: t for name, t in tensors.items() if _is_scale(name)}
    result = {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.int8:
            values = _BYTE_VALUES.index_select(0, tensor.view(torch.uint8).flatten().int())
            scale = scales[name.removesuffix(".weight")].float()
            result[name] = values.view(*scale.shape, MXFP4_GROUP).mul_(scale[..., None]).flatten(1)
        elif tensor.dtype == torch.float8_e4m3fn:
            scale = scales[name.removesuffix(".weight")].float()
            result[name] = tensor.float() * spread_block_scales(scale, tensor.shape)
        elif not _is_scale(name):
            result[name] = tensor.float() if tensor.is_floating_point() else tensor
    return result


def _is_scale(name: str) -> bool:
    return name.endswith((".scale", ".weight_scale_inv"))


def round_bf16(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


def round_int8(x: torch.Tensor, group: int = 32) -> torch.Tensor:
    groups = torch.nn.functional.pad(x, (0, -x.shape[-1] % group)).unflatten(-1, (-1, group))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scale).round() * scale).flatten(-2)[..., : x.shape[-1]]


def round_e4m3(x: torch.Tensor, group: int = 64) -> torch.Tensor:
    groups = x.unflatten(-1, (-1, group))
    scale = _power_of_two_scale(groups, largest_code=448, floor=1e-4)
    return ((groups / scale).to(torch.float8_e4m3fn).float() * scale).flatten(-2)


def round_e2m1_by_32(x: torch.Tensor) -> torch.Tensor:
    groups = x.unflatten(-1, (-1, 32))
    return _round_e2m1(groups, _power_of_two_scale(groups, largest_code=6, floor=6 * 2.0**-126))


def round_e2m1_by_16(x: torch.Tensor) -> torch.Tensor:
    groups = x.unflatten(-1, (-1, 16))
    scale = (groups.abs().amax(-1, keepdim=True) / 6).clamp(2.0**-9, 448)
    return _round_e2m1(groups, scale.to(torch.float8_e4m3fn).float())


def _round_e2m1(groups: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    codes = (groups / scale).clamp(-6, 6)
    step = torch.where(codes.abs() < 2, 0.5, torch.where(codes.abs() < 4, 1.0, 2.0))
    return ((codes / step).round() * step * scale).flatten(-2)


def _power_of_two_scale(groups: torch.Tensor, largest_code: float, floor: float) -> torch.Tensor:
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=floor).double()
    return (largest / largest_code).log2().ceil().exp2().float()


def hadamard(x: torch.Tensor) -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return x @ matrix / len(matrix) ** 0.5
