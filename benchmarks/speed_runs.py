"""The runs of Tandem and of ik_llama.cpp that the rows of speed_table.py share."""

import argparse
import json
import os
import statistics
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from deepseek_v4_gguf import write_deepseek_v4
from minimax_gguf import write_minimax
from results import Recorder
from tandem_runs import NVFP4, Json, bench, bench_path, output_of, read_config, row_of

CUT_LAYERS = 12
QUARTER = ("--device", "cuda", "--kt-gpu-experts-ratio", 0.25)
DECODE = ("decode", 512)
PREFILL = ("prefill", 512)
PEER_QUARTER = ("-ngl", 99, "--n-cpu-moe", CUT_LAYERS * 3 // 4)
DEEPSEEK_CUT = {"num_hidden_layers": 5, "first_k_dense_replace": 1}


class Runs:
    """Runs each command once, however many rows need it, and keeps the reports."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.config = read_config(options.config)
        self.recorder = Recorder(options)
        self.reports: list[Json] = []
        self.by_command: dict[str, Json] = {}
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

    def other_model(self, name: str, config: Json, *flags: object) -> Json:
        key = json.dumps([config, *flags], default=str)
        if key not in self.by_command:
            self.remove_peer_models()
            self.by_command[key] = bench(self.options.tandem, config, "--repeats", self.options.repeats, *flags)
            self.keep({"model": name, "tandem": self.by_command[key]})
        return self.by_command[key]

    def minimax_config(self) -> Json:
        return read_config(self.options.minimax_config) | {"num_hidden_layers": CUT_LAYERS}

    def glm_config(self) -> Json:
        cut = {"num_hidden_layers": CUT_LAYERS + 1, "first_k_dense_replace": 1, "quantization_config": NVFP4}
        return read_config(self.options.glm_config) | cut

    def minimax_q4_k(self, *flags: object) -> tuple[Path, Json]:
        """The GGUF file, which the peer loads too, and Tandem's report on it."""
        model = self.folder / "minimax.gguf"
        if not model.exists():
            self.remove_peer_models()
            write_minimax(self.minimax_config(), model)
        report = bench_path(self.options.tandem, model, *QUARTER, "--repeats", self.options.repeats, *flags)
        self.keep({"model": model.name, "tandem": report})
        return model, report

    def cut(self, gpu_share: float, *flags: object) -> Json:
        return self.tandem(CUT_LAYERS, "--device", "cuda", "--kt-gpu-experts-ratio", gpu_share, *flags)

    def traced(self) -> Json:
        return self.cut(0.25, "--routing", self.options.trace, "--prompt-tokens", 512, 32768)

    def uniform(self) -> Json:
        return self.cut(0.25, "--prompt-tokens", 512, 4096)

    def all_on_gpu(self) -> Json:
        return self.cut(1, "--prompt-tokens", 512, 4096)

    def whole(self) -> Json:
        flags = ("--device", "cuda", "--routing", self.options.trace, "--prompt-tokens", 512, 32768)
        return self.tandem(self.config["num_hidden_layers"], *flags)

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
        layers: int | None = CUT_LAYERS,
        traced: bool = False,
        **more: float,
    ) -> None:
        """Records the speed of one row of `report`, which `work` names by its kind and its prompt's length."""
        row = row_of(report, *work)
        speed = row["tokens_per_s"]
        figures = {"tokens_per_s": speed, "of_floor": speed / row["floor_tokens_per_s"], "hit_share": row["hit_share"]}
        figures |= more | ({"times_peer": speed / peer} if peer else {})
        peer_figures = {"tokens_per_s": peer} if peer else {}
        settings = {"layers": layers} if layers else {}
        self.recorder.record(table, name, report, figures, peer_figures, "trace" if traced else "uniform", **settings)

    def record_family(self, name: str, report: Json, layers: int, peer: float | None = None) -> None:
        self.record("family_decode", name, report, DECODE, peer, layers=layers)
        self.record("family_prefill", name, report, PREFILL, layers=layers)


def fastest(speeds: Iterable[float | None]) -> float | None:
    return max(filter(None, speeds), default=None)
