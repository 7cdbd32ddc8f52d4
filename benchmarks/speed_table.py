#!/usr/bin/env python3
"""Measures Tandem beside ik_llama.cpp for the table of docs/performance.md. Exits with 1 if a target is missed."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from deepseek_v4_gguf import write_deepseek_v4
from minimax_gguf import write_minimax
from tandem_runs import (
    DATA,
    NVFP4,
    Json,
    add_peer_arguments,
    add_tandem_arguments,
    bench,
    bench_path,
    output_of,
    read_config,
    row_of,
)

CUT_LAYERS = 12
CPU_CUT_LAYERS = 4
QUARTER = ("--device", "cuda", "--kt-gpu-experts-ratio", 0.25)
LADDER = [16 << doublings for doublings in range(10)]


@dataclass(frozen=True)
class Result:
    work: str
    measured: str
    figure: float
    least: float  # the target
    unit: str

    def __str__(self) -> str:
        verdict = "met" if self.figure >= self.least else "MISSED"
        return f"| {self.work} | {self.measured} | {self.figure:.2f} {self.unit} | {self.least:g} | {verdict} |"


class Runs:
    """Runs each command once, however many rows need it, and keeps the reports."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.config = read_config(options.config)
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

    def _peer(self, layers: int, *flags: object) -> float:
        model = self.folder / f"{layers}-layers.gguf"
        if not model.exists():
            write_deepseek_v4(self.config | {"num_hidden_layers": layers}, model)
        return self.peer_on(model, *flags)

    def peer_on(self, model: Path, *flags: object) -> float:
        """Tokens a second: the median of the repeats."""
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

    def peer_cut(self, gpu_share: float, *flags: object) -> float:
        cpu_layers = round(CUT_LAYERS * (1 - gpu_share))
        return self.peer(CUT_LAYERS, "-ngl", 99, *(("--n-cpu-moe", cpu_layers) if cpu_layers else ()), *flags)

    def peer_decode(self, gpu_share: float) -> float:
        return self.peer_cut(gpu_share, "-rtr", int(gpu_share < 1), "-p", 0, "-n", 128)


def speed_of(row: Json) -> str:
    floor, hits = row["tokens_per_s"] / row["floor_tokens_per_s"], row["hit_share"]
    return f"{row['tokens_per_s']:.1f} tokens/s ({floor:.0%} of the floor's, {hits:.0%} hits)"


def beside_peer(work: str, row: Json, peer: float, least: float) -> Result:
    return Result(work, f"{speed_of(row)}; peer {peer:.1f}", row["tokens_per_s"] / peer, least, "of the peer")


def beside_floor(work: str, row: Json, least: float) -> Result:
    return Result(work, speed_of(row), row["tokens_per_s"] / row["floor_tokens_per_s"], least, "of the floor")


def decode_trace(runs: Runs) -> Iterator[Result]:
    row = row_of(runs.traced(), "decode", 512)
    yield beside_peer("Decode, 25%, trace", row, runs.peer_decode(0.25), 2.5)
    yield beside_floor("Decode, 25%, trace", row, 0.55)


def decode_uniform(runs: Runs) -> Iterator[Result]:
    yield beside_peer("Decode, 25%, uniform", row_of(runs.uniform(), "decode", 512), runs.peer_decode(0.25), 1.4)


def decode_none(runs: Runs) -> Iterator[Result]:
    yield beside_peer("Decode, none on the GPU", row_of(runs.cut(0), "decode", 512), runs.peer_decode(0), 1.25)


def decode_cpu_experts(runs: Runs) -> Iterator[Result]:
    report = runs.cut(0, "--pcie-share", 0)
    row = row_of(report, "decode", 512)
    rate, ceiling = row["cpu_expert_bytes_per_s"], report["ceilings"]["ram_bytes_per_s"]
    yield beside_peer("Decode, every expert on the CPU", row, runs.peer_decode(0), 1)
    yield Result(
        "Its expert kernels", f"{rate / 1e9:.1f} of {ceiling / 1e9:.1f} GB/s", rate / ceiling, 0.85, "of RAM's"
    )


def decode_all(runs: Runs) -> Iterator[Result]:
    yield beside_peer("Decode, all on the GPU", row_of(runs.cut(1), "decode", 512), runs.peer_decode(1), 1.4)


def prefill_512(runs: Runs) -> Iterator[Result]:
    peer = runs.peer_cut(0.25, "-cuda", "offload-batch-size=8", "-p", 512, "-n", 0)
    yield beside_peer("Prefill 512, 25%", row_of(runs.uniform(), "prefill", 512), peer, 2)


def prefill_4096(runs: Runs) -> Iterator[Result]:
    peer = runs.peer_cut(0.25, "-p", 4096, "-n", 0)
    yield beside_peer("Prefill 4,096, 25%", row_of(runs.uniform(), "prefill", 4096), peer, 1.4)


def first_token(runs: Runs) -> Iterator[Result]:
    seconds = [row["seconds"] for row in runs.cut(0.25, "--prompt-tokens", *LADDER, "--decode-tokens", 0)["rows"]]
    worst = min(min(seconds[index + 1 :]) / shorter for index, shorter in enumerate(seconds[:-1]))
    measured = ", ".join(f"{1e3 * time:.0f}" for time in seconds) + " ms"
    yield Result("First token, 16 to 8,192", measured, worst, 0.91, "longer over shorter, at worst")


def long_context(runs: Runs) -> Iterator[Result]:
    short, long = (row_of(runs.traced(), "decode", prompt) for prompt in (512, 32768))
    share = long["tokens_per_s"] / short["tokens_per_s"]
    yield Result("Decode after 32,768, 25%, trace", speed_of(long), share, 0.85, "of the speed after 512")


def sixteen_streams(runs: Runs) -> Iterator[Result]:
    row = row_of(runs.cut(0.25, "--batch-sizes", 16, "--prompt-tokens", 64, "--decode-tokens", 48), "decode", 64)
    # The peer's own benchmark of streams feeds them all the same token, so that they share their experts. Steps of
    # 16 random tokens read the experts that 16 streams would, and spare it some attention and logits.
    peer = runs.peer_cut(0.25, "-rtr", 1, "-b", 16, "-ub", 16, "-p", 192, "-n", 0)
    yield beside_peer("Decode, 16 streams, 25%, uniform", row, peer, 1)
    yield beside_floor("Decode, 16 streams, 25%, uniform", row, 0.7)


def whole_model(runs: Runs) -> Iterator[Result]:
    report = runs.tandem(runs.config["num_hidden_layers"], "--device", "cuda", "--routing", runs.options.trace)
    ready, peak, planned = report["ready_seconds"], report["peak_ram_bytes"], report["planned_ram_bytes"]
    yield beside_floor("Decode, all layers, trace", row_of(report, "decode", 512), 0.45)
    yield Result("Its start-up", f"{ready:.0f} s", 60 / ready, 1, "times within 60 s")
    measured = f"{peak / 1e9:.1f} GB, planned {planned / 1e9:.1f}"
    yield Result("Its peak RAM", measured, (1.05 * planned + 2e9) / peak, 1, "times within 5% plus 2 GB")


def family_cut(runs: Runs, work: str, config: Json, *flags: object) -> Result:
    runs.remove_peer_models()
    report = bench(runs.options.tandem, config, *QUARTER, "--repeats", runs.options.repeats, *flags)
    runs.keep({"model": work, "tandem": report})
    return beside_floor(f"Decode, {work}, 25%, uniform", row_of(report, "decode", 512), 0.65)


def deepseek_v32(runs: Runs) -> Iterator[Result]:
    config = read_config(runs.options.v32_config) | {"num_hidden_layers": 5, "first_k_dense_replace": 1}
    yield family_cut(runs, "DeepSeek-V3.2 in FP8", config)
    yield family_cut(runs, "DeepSeek-V3.2 in AMXINT4", config, "--kt-method", "AMXINT4")


def glm(runs: Runs) -> Iterator[Result]:
    cut = {"num_hidden_layers": CUT_LAYERS + 1, "first_k_dense_replace": 1, "quantization_config": NVFP4}
    yield family_cut(runs, "GLM-4.5 in NVFP4", read_config(runs.options.glm_config) | cut)


def minimax(runs: Runs) -> Iterator[Result]:
    config = read_config(runs.options.minimax_config) | {"num_hidden_layers": CUT_LAYERS}
    yield family_cut(runs, "MiniMax-M2 in FP8", config)


def minimax_q4_k(runs: Runs) -> Iterator[Result]:
    runs.remove_peer_models()
    model = runs.folder / "minimax.gguf"
    write_minimax(read_config(runs.options.minimax_config) | {"num_hidden_layers": CUT_LAYERS}, model)
    report = bench_path(runs.options.tandem, model, *QUARTER, "--repeats", runs.options.repeats)
    runs.keep({"model": model.name, "tandem": report})
    placed = ("-ngl", 99, "--n-cpu-moe", CUT_LAYERS * 3 // 4)
    peer = max(runs.peer_on(model, *placed, "-rtr", repack, "-p", 0, "-n", 128) for repack in (0, 1))
    yield beside_peer("Decode, MiniMax-M2 in Q4_K, 25%, uniform", row_of(report, "decode", 512), peer, 1)


def cpu_only(runs: Runs) -> Iterator[Result]:
    report = runs.tandem(CPU_CUT_LAYERS, "--device", "cpu", "--decode-tokens", 32)
    peer = max(runs.peer(CPU_CUT_LAYERS, "-ngl", 0, "-rtr", repack, "-p", 512, "-n", 0) for repack in (0, 1))
    # Without a GPU, decode's floor is the time to read its bytes at RAM's ceiling.
    yield beside_floor("Decode, CPU only", row_of(report, "decode", 512), 0.7)
    yield beside_peer("Prefill 512, CPU only", row_of(report, "prefill", 512), peer, 1)


Row = Callable[[Runs], Iterator[Result]]
GPU_ROWS: list[Row] = [
    decode_trace,
    decode_uniform,
    decode_none,
    decode_cpu_experts,
    decode_all,
    prefill_512,
    prefill_4096,
    first_token,
    long_context,
    sixteen_streams,
    whole_model,
    deepseek_v32,
    glm,
    minimax,
    minimax_q4_k,
]
ROWS = {row.__name__: row for row in [*GPU_ROWS, cpu_only]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--rows", nargs="+", choices=ROWS, help="by default, all but cpu_only")
    parser.add_argument("--trace", type=Path, default=DATA / "routing" / "kimi-linear-48b.decode.jsonl")
    parser.add_argument("--v32-config", type=Path, default=DATA / "deepseek-v3.2" / "config.json")
    parser.add_argument("--minimax-config", type=Path, default=DATA / "minimax-m2" / "config.json")
    parser.add_argument("--glm-config", type=Path, default=DATA / "glm-4.5" / "config.reconstructed.json")
    parser.add_argument("--work-dir", type=Path, help="for the peer's model, which takes 44 GB")
    parser.add_argument("--json", type=Path, help="a file for both programs' full reports")
    add_tandem_arguments(parser)
    add_peer_arguments(parser)
    options = parser.parse_args()

    missed = False
    with tempfile.TemporaryDirectory(dir=options.work_dir) as folder:
        runs = Runs(options, Path(folder))
        print("| Work | Measured | Figure | Target | |\n|---|---|---|---|---|")
        for row in [ROWS[name] for name in options.rows] if options.rows else GPU_ROWS:
            for result in row(runs):
                print(result, flush=True)
                missed |= not result.figure >= result.least
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
