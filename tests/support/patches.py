"""Temporary changes to a transformers model."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

INDEX_HEAD = 128


class Patches(ExitStack):
    """Modules are named by the end of their path. Everything is undone on leaving the block."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.config = getattr(model.config, "text_config", model.config)
        self.source = sys.modules[type(model).__module__]

    def modules(self, suffix: str) -> list[torch.nn.Module]:
        found = [module for name, module in self.model.named_modules() if name.endswith(suffix)]
        assert found, f"no module's name ends in {suffix}"
        return found

    def replace(self, owner: Any, attribute: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, attribute, value))

    def set(self, suffix: str, attribute: str, value: Any) -> None:
        for module in self.modules(suffix):
            self.replace(module, attribute, value)

    def wrap(self, owner: Any, attribute: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the function that it replaces, then the arguments."""
        inner = getattr(owner, attribute)
        self.replace(owner, attribute, lambda *args, **kwargs: wrapper(inner, *args, **kwargs))

    def wrap_forward(self, suffix: str, wrapper: Callable[..., Any]) -> None:
        for module in self.modules(suffix):
            self.wrap(module, "forward", wrapper)

    def wrap_attention(self, wrapper: Callable[..., Any]) -> None:
        """The arguments are the layer, queries, keys, values and mask."""
        self.wrap(self.source, "eager_attention_forward", wrapper)

    def wrap_delta_rule(self, wrapper: Callable[..., Any]) -> None:
        """If the model has it. The arguments are the queries, keys and values, and `g` and `beta` by name."""
        for name in ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention"):
            if hasattr(self.source, name):
                self.wrap(self.source, name, wrapper)

    def change_index_inputs(self, change: Callable[[torch.Tensor, torch.Tensor], Any]) -> None:
        """The rotated queries and keys of the model's indexer, unless that is DeepSeek-V4's or V4.1's."""
        heads = getattr(self.config, "index_n_heads", getattr(self.config, "indexer_n_heads", None))

        def matmul(inner: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            if left.shape[-2:] != (heads, INDEX_HEAD):
                return inner(left, right)
            queries, keys = change(left, right.mT)
            return inner(queries, keys.mT)

        if heads and not self.config.model_type.startswith("deepseek_v4"):
            self.wrap(torch, "matmul", matmul)

    def change_output(self, suffix: str, change: Callable[[Any], Any]) -> None:
        self.wrap_forward(suffix, lambda inner, *args, **kwargs: change(inner(*args, **kwargs)))

    def change_weights(self, suffix: str, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        found = [
            t for name, t in (*self.model.named_parameters(), *self.model.named_buffers()) if name.endswith(suffix)
        ]
        assert found, f"no tensor's name ends in {suffix}"
        for tensor in found:
            self.callback(setattr, tensor, "data", tensor.data)
            tensor.data = change(tensor.data)


Change = Callable[[Patches], None]
