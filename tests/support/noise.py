"""Tandem's rounding, imitated in the oracle. Tolerances come from this and never from Tandem's output."""

import re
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
    INT8 = "int8"  # inputs of matrices with 4-bit or integer codes have 8 bits
    GPU = "gpu"  # inputs of all matrices, queries, attention probabilities and the delta rule's factors are BF16


def imitate(rounding: Rounding, integer_weights: str | None, seed: int, fp8_cache: bool = False) -> Change:
    def change(patches: Patches) -> None:
        _round_matrix_inputs(
            patches, rounding is Rounding.GPU, None if rounding is Rounding.FP32 else integer_weights, seed
        )
        _round_attention(patches, rounding is Rounding.GPU, fp8_cache)
        if rounding is Rounding.GPU:
            _round_delta_rule(patches)

    return change


def _round_matrix_inputs(patches: Patches, bf16: bool, int8_modules: str | None, seed: int) -> None:
    generator = torch.Generator(torch.get_default_device()).manual_seed(seed)
    int8 = {
        weight.untyped_storage().data_ptr()
        for name, weight in patches.model.named_parameters()
        if int8_modules and re.search(int8_modules, name.removesuffix(".weight"))
    }

    def linear(inner: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if weight.untyped_storage().data_ptr() in int8:
            x = round_int8(x)
        elif bf16:
            x = round_bf16(x)
        y = inner(x, weight, bias)
        return y * (1 + JITTER * torch.randn(y.shape, generator=generator))

    patches.wrap(functional, "linear", linear)
    if bf16 and patches.config.model_type == "deepseek_v4":
        patches.wrap_forward("o_a_proj", lambda inner, x: inner(round_bf16(x)))


def _round_delta_rule(patches: Patches) -> None:
    """The result is rounded too, in place of the state that it is read from."""

    def rule(inner: Any, query: Any, key: Any, value: Any, **kwargs: Any) -> Any:
        result, state = inner(round_bf16(query), round_bf16(key), round_bf16(value), **kwargs)
        return round_bf16(result), state

    patches.wrap_delta_rule(rule)


def _round_attention(patches: Patches, bf16_products: bool, fp8_cache: bool) -> None:
    cache_is_rounded = patches.config.model_type.startswith("deepseek_v4") or (
        fp8_cache and not hasattr(patches.config, "kv_lora_rank")
    )

    def attend(inner: Any, layer: Any, queries: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        if not cache_is_rounded:
            keys, values = round_bf16(keys), round_bf16(values)
        return inner(layer, round_bf16(queries) if bf16_products else queries, keys, values, *args, **kwargs)

    patches.wrap_attention(attend)
    if not fp8_cache:
        patches.change_index_inputs(lambda q, keys: (round_bf16(q) if bf16_products else q, round_bf16(keys)))
    if bf16_products:
        # transformers passes the attention probabilities, and nothing else, through dropout.
        patches.replace(functional, "dropout", lambda probabilities, **_: round_bf16(probabilities))
