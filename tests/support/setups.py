"""The ways to run a server: where it computes, and so how it rounds."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from support.noise import Rounding
from support.server import Server, serve


@dataclass(frozen=True)
class Setup:
    name: str
    flags: tuple[object, ...]
    rounding: Rounding
    marker: str | None = None

    def chunked(self, tokens: int) -> "Setup":
        return self._with(f"chunk{tokens}", "--chunked-prefill-size", tokens)

    def in_two_slices(self) -> "Setup":
        return self._with("slices", "--kt-numa-nodes", 0, 0)

    def without_graphs(self) -> "Setup":
        return self._with("nograph", "--disable-cuda-graph")

    def _with(self, label: str, *flags: object) -> "Setup":
        return replace(self, name=f"{self.name}-{label}", flags=self.flags + flags)

    def serve(self, model: Path, *flags: object) -> AbstractContextManager[Server]:
        limits = ("--kt-cpuinfer", 3, "--max-total-tokens", 2048, "--max-running-requests", 4)
        return serve("--model", model, *limits, *self.flags, *flags)

    def param(self, *before: object) -> Any:
        """For `parametrize`: the given values and then this setup, marked with the hardware that it needs."""
        marks = [getattr(pytest.mark, self.marker)] if self.marker else []
        return pytest.param(*before, self, id="-".join([*map(str, before), self.name]), marks=marks)


CPU = Setup("cpu", ("--device", "cpu"), Rounding.INT8)
REFERENCE = Setup("reference", (*CPU.flags, "--cpu-isa", "reference"), Rounding.FP32)
AVX2 = Setup("avx2", (*CPU.flags, "--cpu-isa", "avx2"), Rounding.INT8, "avx2")
AVX512 = Setup("avx512", (*CPU.flags, "--cpu-isa", "avx512"), Rounding.INT8, "avx512")
GPU = Setup("gpu", ("--device", "cuda"), Rounding.GPU, "gpu")


def gpu_with(experts: int) -> Setup:
    return replace(GPU, name=f"gpu{experts}", flags=(*GPU.flags, "--kt-num-gpu-experts", experts))
