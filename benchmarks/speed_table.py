#!/usr/bin/env python3
"""Measures decode and prefill on random weights, beside ik_llama.cpp if it is given, and updates the results file."""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from deepseek_v4_gguf import write_deepseek_v4
from minimax_gguf import write_minimax
from results import Recorder, add_results_arguments
from tandem_runs import (
    DATA,
    NVFP4,
    Json,
    add_peer_arguments,
    add_tandem_arguments,
    bench,
    bench_path,
    expert_read_rate,
    output_of,
    read_config,
    row_of,
)

CUT_LAYERS = 12
CPU_CUT_LAYERS = 4
QUARTER = ("--device", "cuda", "--kt-gpu-experts-ratio", 0.25)
LADDER = [16 << doublings for doublings in range(10)]
DECODE = ("decode", 512)
PREFILL = ("prefill", 512)


class Runs:
    """Runs each command once, however many rows need it, and keeps the reports."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.config = read_config(options.config)
        self.recorder = Recorder(options)
        self.reports: list[Json] = []
        self.tandem = cache(self._tandem)
        self.peer = cache(self._peer)

    def _tandem(self, layers: int, *flags: object) -> Json:
        config = self.config | {"num_hidden_layers": layers}
        if layers > CUT_LAYERS:
            self.remove_peer_models()  # they may be in RAM, which the whole model needs
        report = bench(self.options.tandem, config, "--repeats", self.options.repeats, *flags)
        self.keep({"layers": layers, "flags": list(map(str, flags)), "tandem": report})
        return report

    def _peer(self, layers: int, *flags: object) -> float | None:
        model = self.folder / f"{layers}-layers.gguf"
        if self.options.peer and not model.exists():
            write_deepseek_v4(self.config | {"num_hidden_layers": layers}, model)
        return self.peer_on(model, *flags)

    def peer_on(self, model: Path, *flags: object) -> float | None:
        """Tokens a second, as the median of the repeats, or None if no peer was given."""
        if not self.options.peer:
            return None
        command = [self.options.peer, "-m", model, "-o", "json", "-r", self.options.repeats, "-t", self.options.threads]
        command += ["-fa", 1, "-fmoe", 1, *(() if "-b" in flags else ("-b", 4096, "-ub", 4096)), *flags]
        output = output_of(command, os.environ | {"GGML_CUDA_HOST_MALLOC_THP": "1"})
        (result,), _ = json.JSONDecoder().raw_decode(output[output.index("[\n") :])
        self.keep({"model": model.name, "flags": list(map(str, flags)), "peer": result})
        return float(statistics.median(result["samples_ts"]))

    def keep(self, report: Json) -> None:
        self.reports.append(report)
        if self.options.json:
            self.options.json.write_text(json.dumps({"version": 1, "runs": self.reports}, indent=1))

    def remove_peer_models(self) -> None:
        for model in self.folder.iterdir():
            model.unlink()

    def cut(self, gpu_share: float, *flags: object) -> Json:
        return self.tandem(CUT_LAYERS, "--device", "cuda", "--kt-gpu-experts-ratio", gpu_share, *flags)

    def traced(self) -> Json:
        return self.cut(0.25, "--routing", self.options.trace, "--prompt-tokens", 512, 32768)

    def uniform(self) -> Json:
        return self.cut(0.25, "--prompt-tokens", 512, 4096)

    def peer_cut(self, gpu_share: float, *flags: object) -> float | None:
        cpu_layers = round(CUT_LAYERS * (1 - gpu_share))
        return self.peer(CUT_LAYERS, "-ngl", 99, *(("--n-cpu-moe", cpu_layers) if cpu_layers else ()), *flags)

    def peer_decode(self, gpu_share: float) -> float | None:
        return self.peer_cut(gpu_share, "-rtr", int(gpu_share < 1), "-p", 0, "-n", 128)

    def record(
        self,
        table: str,
        name: str,
        report: Json,
        work: tuple[str, int] = DECODE,
        peer: float | None = None,
        *,
        layers: int = CUT_LAYERS,
        traced: bool = False,
        **more: float,
    ) -> None:
        """Records the speed of one row of `report`, which `work` names by its kind and its prompt's length."""
        row = row_of(report, *work)
        speed = row["tokens_per_s"]
        figures = {"tokens_per_s": speed, "of_floor": speed / row["floor_tokens_per_s"], "hit_share": row["hit_share"]}
        figures |= more | ({"times_peer": speed / peer} if peer else {})
        peer_figures = {"tokens_per_s": peer} if peer else {}
        self.recorder.record(
            table, name, report, figures, peer_figures, "trace" if traced else "uniform", layers=layers
        )


def fastest(speeds: Iterable[float | None]) -> float | None:
    return max(filter(None, speeds), default=None)


def decode_trace(runs: Runs) -> None:
    runs.record("decode", "25% on the GPU, trace", runs.traced(), DECODE, runs.peer_decode(0.25), traced=True)


def decode_uniform(runs: Runs) -> None:
    runs.record("decode", "25% on the GPU, uniform", runs.uniform(), DECODE, runs.peer_decode(0.25))


def decode_none(runs: Runs) -> None:
    runs.record("decode", "None on the GPU", runs.cut(0), DECODE, runs.peer_decode(0))


def decode_cpu_experts(runs: Runs) -> None:
    report = runs.cut(0, "--pcie-share", 0)
    runs.record("decode", "None on the GPU, `--pcie-share 0`", report, DECODE, runs.peer_decode(0))
    figures = expert_read_rate(report, row_of(report, *DECODE))
    runs.recorder.record("kernels_in_decode", "DeepSeek-V4-Flash, MXFP4", report, figures, layers=CUT_LAYERS)


def decode_all(runs: Runs) -> None:
    runs.record("decode", "All on the GPU", runs.cut(1), DECODE, runs.peer_decode(1))


def prefill_512(runs: Runs) -> None:
    peer = runs.peer_cut(0.25, "-cuda", "offload-batch-size=8", "-p", 512, "-n", 0)
    runs.record("prefill", "512", runs.uniform(), PREFILL, peer)


def prefill_4096(runs: Runs) -> None:
    peer = runs.peer_cut(0.25, "-p", 4096, "-n", 0)
    runs.record("prefill", "4,096", runs.uniform(), ("prefill", 4096), peer)


def first_token(runs: Runs) -> None:
    report = runs.cut(0.25, "--prompt-tokens", *LADDER, "--decode-tokens", 0)
    for tokens in LADDER:
        figures = {"milliseconds": 1e3 * row_of(report, "prefill", tokens)["seconds"]}
        runs.recorder.record("first_token", f"{tokens:,}", report, figures, layers=CUT_LAYERS)


def long_context(runs: Runs) -> None:
    runs.record("decode", "25% on the GPU, trace, after 32,768 tokens", runs.traced(), ("decode", 32768), traced=True)


def sixteen_sequences(runs: Runs) -> None:
    report = runs.cut(0.25, "--batch-sizes", 16, "--prompt-tokens", 64, "--decode-tokens", 48)
    # The peer's own batched benchmark feeds every sequence the same token, so that they share their experts. Steps of
    # 16 random tokens read the experts that 16 sequences would, and spare it some attention and logits.
    peer = runs.peer_cut(0.25, "-rtr", 1, "-b", 16, "-ub", 16, "-p", 192, "-n", 0)
    runs.record("decode", "25% on the GPU, uniform, 16 sequences", report, ("decode", 64), peer)


def slices(runs: Runs) -> None:
    for name, nodes in (("One", [0]), ("Two", [0, 0])):
        report = runs.cut(0.25, "--routing", runs.options.trace, "--kt-numa-nodes", *nodes)
        figures = {f"{work[0]}_tokens_per_s": row_of(report, *work)["tokens_per_s"] for work in (DECODE, PREFILL)}
        runs.recorder.record("slices", name, report, figures, routing="trace", layers=CUT_LAYERS)


def whole_model(runs: Runs) -> None:
    layers = runs.config["num_hidden_layers"]
    report = runs.tandem(layers, "--device", "cuda", "--routing", runs.options.trace)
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


def record_family(runs: Runs, name: str, report: Json, layers: int, peer: float | None = None) -> None:
    runs.record("family_decode", name, report, DECODE, peer, layers=layers)
    runs.record("family_prefill", name, report, PREFILL, layers=layers)


def family_cut(runs: Runs, name: str, config: Json, *flags: object) -> None:
    runs.remove_peer_models()
    report = bench(runs.options.tandem, config, *QUARTER, "--repeats", runs.options.repeats, *flags)
    runs.keep({"model": name, "tandem": report})
    record_family(runs, name, report, config["num_hidden_layers"])


def deepseek_v32(runs: Runs) -> None:
    config = read_config(runs.options.v32_config) | {"num_hidden_layers": 5, "first_k_dense_replace": 1}
    family_cut(runs, "DeepSeek-V3.2, FP8", config)
    family_cut(runs, "DeepSeek-V3.2, AMXINT4", config, "--kt-method", "AMXINT4")


def glm(runs: Runs) -> None:
    cut = {"num_hidden_layers": CUT_LAYERS + 1, "first_k_dense_replace": 1, "quantization_config": NVFP4}
    family_cut(runs, "GLM-4.5, NVFP4", read_config(runs.options.glm_config) | cut)


def minimax(runs: Runs) -> None:
    config = read_config(runs.options.minimax_config) | {"num_hidden_layers": CUT_LAYERS}
    family_cut(runs, "MiniMax-M2.1, FP8", config)


def minimax_q4_k(runs: Runs) -> None:
    runs.remove_peer_models()
    model = runs.folder / "minimax.gguf"
    write_minimax(read_config(runs.options.minimax_config) | {"num_hidden_layers": CUT_LAYERS}, model)
    report = bench_path(runs.options.tandem, model, *QUARTER, "--repeats", runs.options.repeats)
    runs.keep({"model": model.name, "tandem": report})
    placed = ("-ngl", 99, "--n-cpu-moe", CUT_LAYERS * 3 // 4)
    peer = fastest(runs.peer_on(model, *placed, "-rtr", repack, "-p", 0, "-n", 128) for repack in (0, 1))
    record_family(runs, "MiniMax-M2.1, Q4_K", report, CUT_LAYERS, peer)


def cpu_only(runs: Runs) -> None:
    report = runs.tandem(CPU_CUT_LAYERS, "--device", "cpu", "--decode-tokens", 32)
    peer = fastest(runs.peer(CPU_CUT_LAYERS, "-ngl", 0, "-rtr", repack, "-p", 512, "-n", 0) for repack in (0, 1))
    runs.record("cpu_only", "Decode", report, DECODE, layers=CPU_CUT_LAYERS)
    runs.record("cpu_only", "Prefill 512", report, PREFILL, peer, layers=CPU_CUT_LAYERS)


GPU_ROWS: list[Callable[[Runs], None]] = [
    decode_trace,
    decode_uniform,
    decode_none,
    decode_cpu_experts,
    decode_all,
    prefill_512,
    prefill_4096,
    first_token,
    long_context,
    sixteen_sequences,
    slices,
    whole_model,
    deepseek_v32,
    glm,
    minimax,
    minimax_q4_k,
]
ROWS = {row.__name__: row for row in [*GPU_ROWS, cpu_only]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, nargs="?", help="ik_llama.cpp's llama-bench; without it, only Tandem runs")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default, all but cpu_only")
    parser.add_argument("--trace", type=Path, default=DATA / "routing" / "kimi-linear-48b.decode.jsonl")
    parser.add_argument("--v32-config", type=Path, default=DATA / "deepseek-v3.2" / "config.json")
    parser.add_argument("--minimax-config", type=Path, default=DATA / "minimax-m2" / "config.json")
    parser.add_argument("--glm-config", type=Path, default=DATA / "glm-4.5" / "config.reconstructed.json")
    parser.add_argument("--work-dir", type=Path, help="for the peer's model, which takes 44 GB")
    parser.add_argument("--json", type=Path, help="a file for both programs' full reports")
    add_tandem_arguments(parser)
    add_peer_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.work_dir) as folder:
        runs = Runs(options, Path(folder))
        for row in [ROWS[name] for name in options.rows] if options.rows else GPU_ROWS:
            row(runs)


if __name__ == "__main__":
    main()
