"""Tandem's rounding, imitated in the oracle. Tolerances come from this and never from Tandem's output."""

from enum import Enum
from typing import Any

import torch
from torch.nn import functional

from support.number_formats import round_bf16, round_int8
from support.patches import Change, Patches

# Stands for another order of summation, and for the error of a rotary angle held in FP32.
JITTER = 1e-5


class Rounding(Enum):
    """Each includes those before it."""

    FP32 = "fp32"  # only the attention cache is BF16
    INT8 = "int8"  # inputs of MXFP4 matrices have 8 bits
    GPU = "gpu"  # inputs of all matrices, queries and attention probabilities are BF16


def imitate(rounding: Rounding, has_mxfp4: bool, seed: int) -> Change:
    def change(patches: Patches) -> None:
        _round_matrix_inputs(patches, rounding is Rounding.GPU, has_mxfp4 and rounding is not Rounding.FP32, seed)
        _round_attention(patches, rounding is Rounding.GPU)

    return change


def _round_matrix_inputs(patches: Patches, bf16: bool, int8_experts: bool, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    experts = {
        weight.untyped_storage().data_ptr() for name, weight in patches.model.named_parameters() if ".experts." in name
    }

    def linear(inner: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if int8_experts and weight.untyped_storage().data_ptr() in experts:
            x = round_int8(x)
        elif bf16:
            x = round_bf16(x)
        y = inner(x, weight, bias)
        return y * (1 + JITTER * torch.randn(y.shape, generator=generator))

    patches.wrap(functional, "linear", linear)
    if bf16 and patches.model.config.model_type == "deepseek_v4":
        patches.wrap_forward("o_a_proj", lambda inner, x: inner(round_bf16(x)))


def _round_attention(patches: Patches, bf16_products: bool) -> None:
    cache_is_rounded = patches.model.config.model_type == "deepseek_v4"

    def attend(inner: Any, layer: Any, queries: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if not cache_is_rounded:
            keys, values = round_bf16(keys), round_bf16(values)
        return inner(layer, round_bf16(queries) if bf16_products else queries, keys, values, *args, **kwargs)

    patches.wrap_attention(attend)
    if bf16_products:
        # transformers passes the attention probabilities, and nothing else, through dropout.
        patches.replace(functional, "dropout", lambda probabilities, **_: round_bf16(probabilities))
