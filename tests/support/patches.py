"""Temporary changes to a transformers model."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch


class Patches(ExitStack):
    """Modules are named by the end of their path. Everything is undone on leaving the block."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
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

    def change_index_inputs(self, change: Callable[[torch.Tensor, torch.Tensor], Any]) -> None:
        """The rotated queries and keys of V3.2's indexer, if the model has it."""

        def matmul(inner: Any, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            config = self.model.config
            if left.shape[-2:] != (config.index_n_heads, config.index_head_dim):
                return inner(left, right)
            queries, keys = change(left, right.mT)
            return inner(queries, keys.mT)

        if self.model.config.model_type in ("deepseek_v32", "glm_moe_dsa"):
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
