"""What this machine can run. Tandem is not asked, so that a fault in its detection fails tests and skips none."""

import ctypes
import subprocess
import sys
from functools import cache
from pathlib import Path

from support.server import BINARY


@cache
def gpu_count() -> int:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    return count.value if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 else 0


@cache
def has_gpu() -> bool:
    return gpu_count() > 0 and b".nv_fatbin" in BINARY.read_bytes()


def has_nccl() -> bool:
    """Asks a new process, as torch has loaded its own copy into this one."""
    probe = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libnccl.so.2')"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def has_avx2() -> bool:
    return {"avx2", "fma", "f16c"} <= _processor_flags()


def has_avx512() -> bool:
    return {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"} <= _processor_flags()


def has_avx512_bf16() -> bool:
    return has_avx512() and {"avx512_bf16", "avx512vbmi"} <= _processor_flags()


def has_amx() -> bool:
    return {"amx_bf16", "avx512_bf16", "avx512vbmi"} <= _processor_flags()


@cache
def _processor_flags() -> frozenset[str]:
    return frozenset(Path("/proc/cpuinfo").read_text().split())
