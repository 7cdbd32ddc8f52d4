"""A small checkpoint on disk, beside its oracle."""

import random
from functools import cached_property
from pathlib import Path

from support import noise
from support.agreement import Distance, effect_of
from support.cases import CASES
from support.oracle import Oracle
from support.patches import Change

SHARDS = 3
SMALLEST_VOCABULARY = 512


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(SMALLEST_VOCABULARY), k=count)


class Subject:
    def __init__(self, name: str, parent: Path) -> None:
        self.name = name
        self.case = CASES[name]
        self.checkpoint = self.case.make()
        self._parent = parent

    @cached_property
    def folder(self) -> Path:
        return self.checkpoint.write(self._parent / self.name, SHARDS)

    @property
    def flags(self) -> list[object]:
        """What it needs beside --model."""
        flags: list[object] = ["--kv-cache-dtype", "fp8_e4m3"] if self.case.fp8_cache else []
        if experts := self.checkpoint.experts:
            flags += ["--kt-weight-path", self.folder / experts[0], "--kt-method", experts[1]]
        return flags

    @cached_property
    def oracle(self) -> Oracle:
        return Oracle.of_checkpoint(self.checkpoint, self.case.fp8_cache)

    def effect_of(self, change: Change, seed: int = 0) -> Distance:
        return effect_of(change, self.oracle, random_tokens(self.case.prompt_length, seed))

    def noise(self, rounding: noise.Rounding, seed: int = 0) -> Distance:
        return self.effect_of(noise.imitate(rounding, self.checkpoint.integer_weights, seed, self.case.fp8_cache), seed)
