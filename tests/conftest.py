"""Skips the tests whose hardware is missing. Its place also puts `support` on the import path."""

import os

import pytest

from support import hardware

# The server under test needs the other cores.
os.environ.setdefault("OMP_NUM_THREADS", "4" if len(os.sched_getaffinity(0)) >= 12 else "1")

REQUIREMENTS = {
    "gpu": ("needs an NVIDIA GPU and a build with CUDA", hardware.has_gpu),
    "avx2": ("needs a processor with AVX2", hardware.has_avx2),
    "avx512": ("needs a processor with AVX-512 VNNI", hardware.has_avx512),
    "avx512_bf16": ("needs a processor with AVX512-BF16", hardware.has_avx512_bf16),
    "amx": ("needs a processor with AMX", hardware.has_amx),
}


def pytest_configure(config: pytest.Config) -> None:
    for marker, (meaning, _) in REQUIREMENTS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        for marker, (meaning, is_met) in REQUIREMENTS.items():
            if item.get_closest_marker(marker) and not is_met():
                item.add_marker(pytest.mark.skip(reason=meaning))
