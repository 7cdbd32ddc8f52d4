"""Makes a small model's prefill take minutes at no cost, by letting the server's engine thread run only now and then.

ptrace can stop one thread alone, so the others answer and send keep-alives as they would beside a large model.
"""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support.server import Server

PTRACE_DETACH, PTRACE_SEIZE, PTRACE_INTERRUPT = 17, 0x4206, 0x4207
WAIT_FOR_THREADS = 0x40000000  # __WALL
BURST_SECONDS = 0.001
# Steps must stay short, or the server's watchdog would end it. They must also be many: on a busy machine a burst can
# overrun by 50 ms, which is a whole prompt in large steps.
FLAGS = ("--chunked-prefill-size", 4, "--kt-cpuinfer", 1)

_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request: int, thread: int) -> None:
    if _libc.ptrace(request, thread, None, None) != 0:
        raise OSError(ctypes.get_errno(), "ptrace failed; where it is forbidden, give --prefill-seconds 0")


@contextmanager
def _stopped(thread: int) -> Iterator[None]:
    _ptrace(PTRACE_SEIZE, thread)
    _ptrace(PTRACE_INTERRUPT, thread)
    os.waitpid(thread, WAIT_FOR_THREADS)
    try:
        yield
    finally:
        _ptrace(PTRACE_DETACH, thread)


def _run_times(server: Server) -> dict[int, float]:
    """In seconds, by thread."""
    threads = Path(f"/proc/{server.process.pid}/task").iterdir()
    return {int(thread.name): int((thread / "schedstat").read_text().split()[0]) / 1e9 for thread in threads}


def find_engine_thread(server: Server, key: str) -> int:
    """It is the one that works most during a prefill."""
    before = _run_times(server)
    request = {"input_ids": [0] * 4096, "sampling_params": {"max_new_tokens": 1}}
    assert server.request("POST", "/generate", request, {"x-api-key": key}).status == 200
    after = _run_times(server)
    return max(before, key=lambda thread: after.get(thread, 0) - before[thread])


def hold_back(server: Server, thread: int, seconds: float) -> None:
    """One pause, and then one burst of work."""
    with _stopped(thread):
        time.sleep(seconds)
        enough = _run_times(server)[thread] + BURST_SECONDS
    # On a busy machine it must wait for a core, and with no request it does not run at all.
    patience = time.monotonic() + 0.5
    while _run_times(server)[thread] < enough and time.monotonic() < patience:
        time.sleep(BURST_SECONDS)
