#!/usr/bin/env python3
"""Measures decode and prefill on random weights, beside the peers that are given, and updates the results file."""

import argparse
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import decode_rows
import desktop_rows
import draft_rows
import family_rows
import long_prompt_rows
from peers import PEER_DECODE, batch, best_of
from results import add_results_arguments
from speed_runs import CUT_LAYERS, DECODE, DEEPSEEK_CUT, LADDER, LONG_PROMPT, PREFILL, QUARTER, Runs
from tandem_runs import (
    DATA,
    Json,
    add_peer_arguments,
    add_tandem_arguments,
    bench_path,
    expert_read_rate,
    read_config,
    row_of,
)

CPU_CUT_LAYERS = 4


def decode_trace(runs: Runs) -> None:
    report, peer = runs.traced(), runs.peer_quarter().get(PEER_DECODE)
    runs.record("decode", "25% on the GPU, trace", report, DECODE, peer, freetoken=runs.freetoken("trace"), traced=True)


def decode_uniform(runs: Runs) -> None:
    report, peer = runs.cut(0.25), runs.peer_quarter().get(PEER_DECODE)
    runs.record("decode", "25% on the GPU, uniform", report, DECODE, peer, freetoken=runs.freetoken("uniform"))


def decode_none(runs: Runs) -> None:
    runs.record("decode", "None on the GPU", runs.cut(0), DECODE, runs.peer_none_on_gpu())


def decode_cpu_experts(runs: Runs) -> None:
    report = runs.cut(0, "--pcie-share", 0)
    runs.record("decode", "None on the GPU, `--pcie-share 0`", report, DECODE, runs.peer_none_on_gpu())
    figures = expert_read_rate(report, row_of(report, *DECODE))
    runs.recorder.record("kernels_in_decode", "DeepSeek-V4-Flash, MXFP4", report, figures, layers=CUT_LAYERS)


def decode_all(runs: Runs) -> None:
    report, peer = runs.all_on_gpu(), runs.peer_all_on_gpu().get(PEER_DECODE)
    runs.record("decode", "All on the GPU", report, DECODE, peer, freetoken=runs.freetoken("uniform", 1))


def prefill(runs: Runs) -> None:
    report = runs.cut(0.25, "--prompt-tokens", *LADDER, "--decode-tokens", 0)
    for tokens in LADDER:
        work = ("prefill", tokens)
        peer, freetoken = runs.peer_quarter().get(work), runs.freetoken(f"prefill {tokens}")
        wait = 1e3 * row_of(report, *work)["seconds"]
        runs.record("prefill", f"{tokens:,}", report, work, peer, freetoken=freetoken, milliseconds=wait)


def long_context(runs: Runs) -> None:
    name, work = f"25% on the GPU, trace, after {LONG_PROMPT:,} tokens", ("decode", LONG_PROMPT)
    # Repacking makes the peer's prompt slow, but that is not timed, and it decodes a third faster.
    peer = runs.peer_cut(0.25, "-rtr", 1, "-p", 0, "-n", 0, "-gp", f"{LONG_PROMPT},128").get(work)
    runs.record("decode", name, runs.traced(), work, peer, traced=True)


def sixteen_sequences(runs: Runs) -> None:
    report = runs.cut(0.25, "--batch-sizes", 16, "--prompt-tokens", 64, "--decode-tokens", 48)
    # The peer's own batched benchmark feeds every sequence the same token, so that they share their experts. Steps of
    # 16 random tokens read the experts that 16 sequences would, and spare it some attention and logits.
    peer = runs.peer_cut(0.25, "-rtr", 1, *batch(16), "-p", 192, "-n", 0).get(("prefill", 192))
    runs.record("decode", "25% on the GPU, uniform, 16 sequences", report, ("decode", 64), peer)


def slices(runs: Runs) -> None:
    for name, nodes in (("One", [0]), ("Two", [0, 0])):
        report = runs.cut(0.25, "--routing", runs.options.trace, "--kt-numa-nodes", *nodes)
        figures = {f"{work[0]}_tokens_per_s": row_of(report, *work)["tokens_per_s"] for work in (DECODE, PREFILL)}
        runs.recorder.record("slices", name, report, figures, routing="trace", layers=CUT_LAYERS)


def whole_model(runs: Runs) -> None:
    layers = runs.config["num_hidden_layers"]
    report = runs.whole()
    runs.record(
        "whole_model",
        "DeepSeek-V4-Flash",
        report,
        layers=layers,
        traced=True,
        ready_seconds=report["ready_seconds"],
        peak_ram_gb=report["peak_ram_bytes"] / 1e9,
        planned_ram_gb=report["planned_ram_bytes"] / 1e9,
    )


def family_cut(runs: Runs, name: str, config: Json, *flags: object) -> None:
    runs.record_family(name, runs.other_model(name, config, *QUARTER, *flags), config["num_hidden_layers"])


def deepseek_v32(runs: Runs) -> None:
    config = read_config(runs.options.v32_config) | DEEPSEEK_CUT
    family_cut(runs, "DeepSeek-V3.2, FP8", config)
    family_cut(runs, "DeepSeek-V3.2, AMXINT4", config, "--kt-method", "AMXINT4")


def glm(runs: Runs) -> None:
    family_cut(runs, "GLM-4.5, NVFP4", runs.glm_config())


def minimax(runs: Runs) -> None:
    family_cut(runs, "MiniMax-M2.1, FP8", runs.minimax_config())


def cpu_only(runs: Runs) -> None:
    report = runs.tandem(CPU_CUT_LAYERS, "--device", "cpu", "--decode-tokens", 32)
    peer = best_of(runs.peer(CPU_CUT_LAYERS, "-ngl", 0, "-rtr", repack, "-p", 512, "-n", 32) for repack in (0, 1))
    runs.record("cpu_only", "Decode", report, DECODE, peer.get(PEER_DECODE), layers=CPU_CUT_LAYERS)
    runs.record("cpu_only", "Prefill 512", report, PREFILL, peer.get(PREFILL), layers=CPU_CUT_LAYERS)


def cpu_long_prompt(runs: Runs) -> None:
    model, tokens = runs.options.gguf, 8192
    if model is None:
        sys.exit("cpu_long_prompt needs --gguf")
    flags = ("--device", "cpu", "--repeats", runs.options.repeats, *long_prompt_rows.prefill_of(tokens))
    report = bench_path(runs.options.tandem, model, *flags)
    # Repacking, batch and cache type. The peer may use an 8-bit cache, though Tandem's is BF16.
    native = "bf16" if re.search("avx512_bf16|amx", report["cpu"]) else "f16"  # without those, BF16 aborts it
    tried = [(0, 512, "f16"), (1, 512, native), (1, 512, "q8_0"), (1, 2048, "q8_0")]
    settings = [("-rtr", repack, *batch(size), "-ctk", kind, "-ctv", kind) for repack, size, kind in tried]
    peer = best_of(runs.peer_on(model, "-ngl", 0, *each, "-p", tokens, "-n", 0) for each in settings)
    runs.record("cpu_long_prompt", model.stem, report, ("prefill", tokens), peer.get(("prefill", tokens)), layers=None)


OWN_ROWS: list[Callable[[Runs], None]] = [
    decode_trace,
    decode_uniform,
    decode_none,
    decode_cpu_experts,
    decode_all,
    prefill,
    long_context,
    sixteen_sequences,
    slices,
    whole_model,
    deepseek_v32,
    glm,
    minimax,
]
GPU_ROWS = {
    row.__name__: row
    for row in OWN_ROWS + decode_rows.ROWS + long_prompt_rows.ROWS + draft_rows.ROWS + desktop_rows.ROWS
} | family_rows.ROWS
ROWS = GPU_ROWS | {row.__name__: row for row in (cpu_only, cpu_long_prompt)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, nargs="?", help="ik_llama.cpp's llama-bench; without it, only Tandem runs")
    parser.add_argument("--freetoken", type=Path, help="a program that times FreeToken on V4's first 12 layers")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default, all that need a GPU")
    parser.add_argument("--trace", type=Path, default=DATA / "routing" / "kimi-linear-48b.decode.jsonl")
    parser.add_argument("--v3-config", type=Path, default=DATA / "deepseek-v3" / "config.json")
    parser.add_argument("--v32-config", type=Path, default=DATA / "deepseek-v3.2" / "config.json")
    parser.add_argument("--minimax-config", type=Path, default=DATA / "minimax-m2" / "config.json")
    parser.add_argument("--glm-config", type=Path, default=DATA / "glm-4.5" / "config.reconstructed.json")
    parser.add_argument("--gguf", type=Path, help="a small real model, for cpu_long_prompt")
    parser.add_argument(
        "--table-file", type=Path, default=Path("table.bin"), help="for cold_table; made if absent, 20 GB"
    )
    parser.add_argument(
        "--disk-model", type=Path, default=Path("cut.gguf"), help="for disk_tier; made if absent, 44 GB"
    )
    parser.add_argument("--work-dir", type=Path, help="for the peer's model, which takes 44 GB")
    parser.add_argument("--json", type=Path, help="a file for all programs' full reports")
    add_tandem_arguments(parser)
    add_peer_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.work_dir) as folder:
        runs = Runs(options, Path(folder))
        for name in options.rows or GPU_ROWS:
            ROWS[name](runs)


if __name__ == "__main__":
    main()
