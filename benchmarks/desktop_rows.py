"""The rows of speed_table.py for a desktop's limits: a GPU of 24 GB, too little RAM, and a restart."""

import ctypes
import json
import mmap
import os
import random
import re
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from deepseek_v4_gguf import write_deepseek_v4
from peers import run_llama_bench
from sampling_speed import seconds_for
from speed_runs import CUT_LAYERS, DECODE, PEER_TENTH, PREFILL, QUARTER, Runs
from tandem_runs import Json, bench_path, row_of, serve

GPU_BYTES = 24 << 30
LONG_TOKENS = 262144
TURN_TOKENS = 32768
SHORT_TOKENS = 100


def generate(url: str, prompt: list[int], **more: object) -> Json:
    body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 1, "temperature": 0}, **more}
    with urllib.request.urlopen(url + "/generate", json.dumps(body).encode()) as response:
        info: Json = json.load(response)["meta_info"]
    return info


def cache_bytes(url: str) -> float:
    with urllib.request.urlopen(url + "/metrics") as response:
        return float(re.findall(r"^tandem:expert_cache_bytes\S* (\S+)", response.read().decode(), re.MULTILINE)[0])


def short_speed(url: str, repeats: int) -> float:
    """At this temperature random weights fall into no loop, and routing is uniform."""
    sampling = {"temperature": 100}
    seconds_for(url, 2 * SHORT_TOKENS, sampling, {})  # the split of misses settles
    return statistics.median(SHORT_TOKENS / seconds_for(url, SHORT_TOKENS, sampling, {}) for _ in range(repeats))


@contextmanager
def cut_folder(runs: Runs) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(runs.config | {"num_hidden_layers": CUT_LAYERS}))
        yield Path(folder)


class HeldGpu:
    """Takes all of the first GPU's free memory but `left` bytes, until close()."""

    def __init__(self, left: int) -> None:
        self.cuda, context, self.memory = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuMemAlloc_v2", ctypes.byref(self.memory), ctypes.c_size_t(max(self.free_bytes() - left, 1)))

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self.cuda, function)(*arguments):
            raise SystemExit(f"{function} failed with status {status}")

    def free_bytes(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value

    def close(self) -> None:
        self.call("cuDevicePrimaryCtxRelease_v2", 0)


def small_gpu(runs: Runs) -> None:
    report = runs.ceilings()
    repeats, gpu = runs.options.repeats, HeldGpu(GPU_BYTES)
    with cut_folder(runs) as folder:
        with serve(runs.options.tandem, "--model", folder, "--context-length", 4096) as (url, _):
            figures = {"short_context_tokens_per_s": short_speed(url, repeats)}
        with serve(runs.options.tandem, "--model", folder) as (url, _):
            figures["tokens_per_s"] = short_speed(url, repeats)
            full, free = cache_bytes(url), gpu.free_bytes()
            text = random.choices(range(50_000), k=LONG_TOKENS)
            for length in range(TURN_TOKENS, LONG_TOKENS + 1, TURN_TOKENS):
                if generate(url, text[:length])["cached_tokens"] < length - TURN_TOKENS - 256:
                    raise SystemExit("a turn was not resumed from the one before")
            figures |= {"cache_when_long": cache_bytes(url) / full, "grown_gb": (free - gpu.free_bytes()) / 1e9}
            figures["later_tokens_per_s"] = short_speed(url, repeats)
            figures["cache_later"] = cache_bytes(url) / full
    gpu.close()
    figures["of_short_context"] = figures["tokens_per_s"] / figures["short_context_tokens_per_s"]
    runs.recorder.record("small_gpu", "DeepSeek-V4-Flash", report, figures, layers=CUT_LAYERS)


def restart(runs: Runs) -> None:
    report = runs.ceilings()
    prompt = random.choices(range(50_000), k=TURN_TOKENS + 1)
    answers = []
    with cut_folder(runs) as folder:
        for _ in range(2):
            with serve(runs.options.tandem, "--model", folder, *QUARTER, "--prefix-cache-dir", folder / "p") as (
                url,
                _,
            ):
                generate(url, random.choices(range(50_000), k=300))  # the warm-up
                for file in folder.glob("p/*/*"):
                    drop_from_page_cache(file)
                start = time.perf_counter()
                generate(url, prompt)
                seconds = time.perf_counter() - start
                scores = generate(url, prompt, return_logprob=True, top_logprobs_num=5)["output_top_logprobs"][0]
                answers.append((seconds, np.array([score[0] for score in scores])))
    (prefill, before), (resume, after) = answers
    figures = {"prefill_seconds": prefill, "resume_seconds": resume, "times_sooner": prefill / resume}
    figures["score_difference"] = float(np.abs(after - before).max())
    runs.recorder.record("restart", "DeepSeek-V4-Flash", report, figures, layers=CUT_LAYERS, repeats=1)


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def ram_held_to(left: int) -> Iterator[None]:
    """Takes all available RAM but `left` bytes. The machine must have no swap."""
    available = 1024 * int(re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())[0])
    memory = mmap.mmap(-1, max(available - left, 1), mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    memory.madvise(mmap.MADV_DONTFORK)
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(lambda part: part.fill(1), np.array_split(np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE], 256))
        )
    yield


def disk_tier(runs: Runs) -> None:
    """The peer maps the file, and gets the RAM that Tandem has taken at most. It places whole matrices."""
    model = runs.options.disk_model
    if not model.exists():
        write_deepseek_v4(runs.config | {"num_hidden_layers": CUT_LAYERS}, model)
    drop_from_page_cache(model)
    flags = ("--device", "cuda", "--kt-gpu-experts-ratio", 0.1, "--ram-experts-ratio", 0.7, "--decode-tokens", 48)
    report = bench_path(runs.options.tandem, model, *flags, "--repeats", runs.options.repeats)
    runs.keep({"model": model.name, "tandem": report})
    more = {
        "disk_gb_per_s": report["ceilings"]["disk_bytes_per_s"] / 1e9,
        "prefill_tokens_per_s": row_of(report, *PREFILL)["tokens_per_s"],
        "peak_ram_gb": report["peak_ram_bytes"] / 1e9,
        "planned_ram_gb": report["planned_ram_bytes"] / 1e9,
    }
    runs.record("disk_tier", "DeepSeek-V4-Flash", report, DECODE, **more)
    if not runs.options.peer:
        return
    command = [runs.options.peer, "-m", model, "-t", runs.options.threads, *PEER_TENTH]
    command += ["-p", 0, "-n", 48, "-r", runs.options.repeats + 1]
    drop_from_page_cache(model)
    with ram_held_to(max(report["peak_ram_bytes"], report["planned_ram_bytes"])):
        (result,) = run_llama_bench(command, GGML_CUDA_NO_PINNED="1")
    runs.keep({"model": model.name, "peer": [result]})
    peer = statistics.median(result["samples_ts"][1:])  # the first fills the page cache
    runs.record("disk_tier", "DeepSeek-V4-Flash", report, DECODE, peer, **more)


ROWS = [small_gpu, restart, disk_tier]
