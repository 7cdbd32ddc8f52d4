#!/usr/bin/env python3
"""Times Tandem's CPU expert kernels beside kt-kernel's, which must be installed, and updates the results file.

Every token picks all of a layer's experts, so a batch gives each expert that many tokens. There are enough layers that
weights always come from RAM. Both sides' times include preparing the activations and summing the outputs.
"""

import argparse
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from results import Recorder, add_results_arguments
from tandem_runs import Json, add_peer_arguments, add_tandem_arguments, bench, read_config, row_of

LAYERS = 8
EXPERTS = 8
TOKENS = (1, 8, 64)
FORMATS = {"MXFP4": "fp4", "FP8": "fp8"}


def to_bf16(values: NDArray[Any]) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def random_matrix(name: str, rows: int, columns: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Codes and scales, in the types that kt-kernel takes."""
    random = np.random.default_rng(rows)
    if name == "MXFP4":
        return random.integers(0, 256, rows * columns // 2, np.uint8), to_bf16(np.full(rows * columns // 32, 2.0**-8))
    finite = np.uint8(0xBF)
    return random.integers(0, 256, rows * columns, np.uint8) & finite, np.full(rows * columns >> 14, 0.03, np.float32)


def load_peer_layer(kernels: Any, pool: Any, name: str, config: Json, matrices: Json) -> Any:
    settings = kernels.moe.MOEConfig(EXPERTS, EXPERTS, config["hidden_size"], config["moe_intermediate_size"], 0)
    settings.pool = pool.backend_
    settings.max_len = max(TOKENS)
    settings.swiglu_limit = config["swiglu_limit"]
    for part, (codes, scales) in matrices.items():
        setattr(settings, f"{part}_projs", [[codes.ctypes.data] * EXPERTS])  # it makes its own copy of each
        setattr(settings, f"{part}_scales", [[scales.ctypes.data] * EXPERTS])
    settings.quant_config.bits, settings.quant_config.group_size = (4, 32) if name == "MXFP4" else (8, 128)
    settings.quant_config.zero_point = False
    # The order in which kt-kernel itself chooses.
    choices = ("AMXFP4_KGroup_MOE", "AVX2MXFP4_MOE") if name == "MXFP4" else ("AMXFP8_MOE", "AVX2FP8_MOE")
    layer = next(getattr(kernels.moe, choice) for choice in choices if hasattr(kernels.moe, choice))(settings)
    ids = np.arange(EXPERTS, dtype=np.int64)
    pool.submit(layer.load_weights_task(ids.ctypes.data))
    pool.sync()
    return layer


def time_peer(name: str, config: Json, threads: int, repeats: int) -> list[float]:
    """Seconds for an expert, at each of TOKENS."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # it logs there
    kernels = importlib.import_module("kt_kernel").kt_kernel_ext
    workers = kernels.WorkerPoolConfig()
    workers.subpool_count, workers.subpool_numa_map, workers.subpool_thread_count = 1, [0], [threads]
    pool = kernels.CPUInfer(workers)
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    matrices = {part: random_matrix(name, *shape) for part, shape in shapes.items()}
    layers = [load_peer_layer(kernels, pool, name, config, matrices) for _ in range(LAYERS)]

    def time_batch(tokens: int) -> float:
        count = np.array([tokens], np.int32)
        ids = np.tile(np.arange(EXPERTS, dtype=np.int64), tokens)
        weights = np.full(ids.size, 1 / EXPERTS, np.float32)
        x = to_bf16(np.random.default_rng(0).standard_normal(tokens * hidden))
        out = np.zeros_like(x)
        addresses = [array.ctypes.data for array in (ids, weights, x, out)]
        tasks = [layer.forward_task(count.ctypes.data, EXPERTS, *addresses, False) for layer in layers]
        start = time.perf_counter()
        for task in tasks:
            pool.submit(task)
        pool.sync()
        seconds = time.perf_counter() - start
        if not out.any():
            sys.exit("kt-kernel gave no output, so no time is reported")
        return seconds / (LAYERS * EXPERTS)

    return [statistics.median([time_batch(tokens) for _ in range(repeats + 1)][1:]) for tokens in TOKENS]


def time_peer_at_its_best(name: str, config: Json, options: argparse.Namespace) -> list[float]:
    """A further thread of kt-kernel's spins beside its workers, so it is also tried with a core left for that."""
    runs = []
    for threads in sorted({options.threads, max(1, options.threads - 1)}):
        # In a process of its own, so that no thread outlasts the run.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            runs.append(process.submit(time_peer, name, config, threads, options.repeats).result())
        print(f"kt-kernel, {name}, {threads} threads:", *(f"{1e6 * s:.0f}" for s in runs[-1]), file=sys.stderr)
    return [min(cell) for cell in zip(*runs, strict=True)]


def time_tandem(name: str, config: Json, options: argparse.Namespace) -> tuple[list[float], Json]:
    """Seconds for an expert, at each of TOKENS, and the report that they come from."""
    layer = {"n_routed_experts": EXPERTS, "num_experts_per_tok": EXPERTS, "expert_dtype": FORMATS[name]}
    small_rest = {"num_hidden_layers": LAYERS, "num_attention_heads": 8, "o_lora_rank": 128, "vocab_size": 1024}
    flags = ["--kt-num-gpu-experts", 0, "--pcie-share", 0, "--kt-cpuinfer", options.threads]
    flags += ["--prompt-tokens", *TOKENS[1:], "--decode-tokens", 8, "--repeats", options.repeats]
    report = bench(options.tandem, config | layer | small_rest, *flags)
    decode = row_of(report, "decode", TOKENS[1])
    seconds = [decode["cpu_expert_seconds"] / decode["tokens"]]
    seconds += [row_of(report, "prefill", tokens)["cpu_expert_seconds"] for tokens in TOKENS[1:]]
    return [step / (LAYERS * EXPERTS) for step in seconds], report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_tandem_arguments(parser)
    add_peer_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()
    config = read_config(options.config)

    recorder = Recorder(options)
    for name in FORMATS:
        peer_seconds = time_peer_at_its_best(name, config, options)
        seconds, report = time_tandem(name, config, options)
        for tokens, ours, theirs in zip(TOKENS, seconds, peer_seconds, strict=True):
            figures, peer = {"microseconds": 1e6 * ours}, {"microseconds": 1e6 * theirs}
            recorder.record("kt_kernel", f"{name}, {tokens}", report, figures, peer, "every expert")


if __name__ == "__main__":
    main()
