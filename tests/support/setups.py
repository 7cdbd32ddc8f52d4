"""The ways to run a server: where it computes, and so how it rounds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from support.hardware import gpu_count, has_avx512_bf16
from support.noise import Rounding
from support.server import Server, serve


@dataclass(frozen=True)
class Setup:
    name: str
    flags: tuple[object, ...]
    rounding: Rounding
    marker: str | None = None
    evidence: tuple[str, ...] = ()  # patterns in the log: a flag that was ignored would leave the numbers right

    def chunked(self, tokens: int) -> "Setup":
        return self._with(f"chunk{tokens}", "--chunked-prefill-size", tokens)

    def in_two_slices(self) -> "Setup":
        return replace(self._with("slices", "--kt-numa-nodes", 0, 0), evidence=(*self.evidence, "in 2 slice"))

    def in_ranks(self, count: int) -> "Setup":
        sharing = ("--share-one-gpu",) if self.marker == "gpu" and gpu_count() < count else ()
        split = self._with(f"tp{count}", "--tp", count, "--watchdog-timeout", 30, *sharing)
        return replace(split, evidence=(*self.evidence, f"Rank {count - 1}: "))

    def fetching(self, share: float) -> "Setup":
        return self._with(f"pcie{share}", "--pcie-share", share)

    def without_graphs(self) -> "Setup":
        return self._with("nograph", "--disable-cuda-graph")

    def _with(self, label: str, *flags: object) -> "Setup":
        return replace(self, name=f"{self.name}-{label}", flags=self.flags + flags)

    @contextmanager
    def serve(self, model: Path, *flags: object) -> Iterator[Server]:
        limits = ("--kt-cpuinfer", 3, "--max-total-tokens", 2048, "--max-running-requests", 4)
        with serve("--model", model, *limits, *self.flags, *flags) as server:
            for pattern in self.evidence:
                assert re.search(pattern, server.log), pattern
            yield server

    def param(self, *before: object) -> Any:
        """For `parametrize`: the given values and then this setup, marked with the hardware that it needs."""
        marks = [getattr(pytest.mark, self.marker)] if self.marker else []
        return pytest.param(*before, self, id="-".join([*map(str, before), self.name]), marks=marks)


CPU = Setup("cpu", ("--device", "cpu"), Rounding.GPU if has_avx512_bf16() else Rounding.INT8)
REFERENCE = Setup("reference", (*CPU.flags, "--cpu-isa", "reference"), Rounding.FP32, evidence=(r"CPU \(reference",))
AVX2 = Setup("avx2", (*CPU.flags, "--cpu-isa", "avx2"), Rounding.INT8, "avx2", (r"CPU \(avx2",))
AVX512 = Setup("avx512", (*CPU.flags, "--cpu-isa", "avx512"), Rounding.INT8, "avx512", (r"CPU \(avx512,",))
AVX512_BF16 = Setup(
    "avx512_bf16", (*CPU.flags, "--cpu-isa", "avx512_bf16"), Rounding.GPU, "avx512_bf16", (r"CPU \(avx512_bf16",)
)
AMX = Setup("amx", (*CPU.flags, "--cpu-isa", "amx"), Rounding.GPU, "amx", (r"CPU \(amx",))
GPU = Setup("gpu", ("--device", "cuda"), Rounding.GPU, "gpu", ("compute capability",))
if "TANDEM_TEST_PORTABLE" in os.environ:
    GPU = replace(GPU, flags=(*GPU.flags, "--portable-kernels"), evidence=(*GPU.evidence, "portable kernels"))


def gpu_with(experts: int) -> Setup:
    placed = r"Experts: [1-9]\d* on the GPU" if experts else "Experts: 0 on the GPU"
    flags = (*GPU.flags, "--kt-num-gpu-experts", experts)
    return replace(GPU, name=f"gpu{experts}", flags=flags, evidence=(*GPU.evidence, placed))
