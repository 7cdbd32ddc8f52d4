"""What this machine can run. Tandem is not asked, so that a fault in its detection fails tests and skips none."""

import ctypes
from functools import cache
from pathlib import Path

from support.server import BINARY


@cache
def has_gpu() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    found = driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0
    return found and b".nv_fatbin" in BINARY.read_bytes()


def has_avx2() -> bool:
    return {"avx2", "fma", "f16c"} <= _processor_flags()


def has_avx512() -> bool:
    return {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"} <= _processor_flags()


def has_amx() -> bool:
    return {"amx_bf16", "avx512_bf16", "avx512vbmi"} <= _processor_flags()


@cache
def _processor_flags() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())
