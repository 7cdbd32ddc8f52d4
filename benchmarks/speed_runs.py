"""The runs of Tandem and of its peers that the rows of speed_table.py share."""

import argparse
import json
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

from deepseek_v4_gguf import write_deepseek_v4
from peers import (
    EARLY_UPLOADS,
    PEER_DECODE,
    Speeds,
    Work,
    batch,
    best_of,
    freetoken_speed,
    prompts,
    run_freetoken,
    run_llama_bench,
    speeds_in,
)
from results import Recorder
from tandem_runs import NVFP4, Json, bench, bench_path, read_config, row_of

CUT_LAYERS = 12
QUARTER = ("--device", "cuda", "--kt-gpu-experts-ratio", 0.25)
DECODE = ("decode", 512)
PREFILL = ("prefill", 512)
LADDER = [16 << doublings for doublings in range(10)]
LONG_PROMPT = 32768
PEER_QUARTER = ("-ngl", 99, "--n-cpu-moe", CUT_LAYERS * 3 // 4)
PEER_TENTH = ("-ngl", 99, "-ot", r"blk\.([0-9]\.ffn_.*|10\.ffn_(gate|up))_exps=CPU")  # 32 of the 36 matrices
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

    def _peer(self, layers: int, *flags: object) -> Speeds:
        model = self.folder / f"{layers}-layers.gguf"
        if self.options.peer and not model.exists():
            write_deepseek_v4(self.config | {"num_hidden_layers": layers}, model)
        return self.peer_on(model, *flags)

    def peer_on(self, model: Path, *flags: object) -> Speeds:
        """ik_llama.cpp's medians, or none if it was not given."""
        if not self.options.peer:
            return {}
        command = [self.options.peer, "-m", model, "-r", self.options.repeats, "-t", self.options.threads]
        results = run_llama_bench(
            [*command, *(() if "-b" in flags else batch(4096)), *flags], GGML_CUDA_HOST_MALLOC_THP="1"
        )
        self.keep({"model": model.name, "flags": list(map(str, flags)), "peer": results})
        return speeds_in(results)

    @cached_property
    def _freetoken(self) -> list[Json]:
        if not self.options.freetoken:
            return []
        results = run_freetoken(self.options.freetoken, self.options.repeats)
        self.keep({"freetoken": results})
        return results

    def freetoken(self, work: str, gpu_share: float = 0.25) -> float | None:
        return freetoken_speed(self._freetoken, work, gpu_share)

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

    def on_gguf(self, write: Callable[[Json, Path], None], config: Json, *lengths: int) -> tuple[Json, Speeds]:
        """Tandem's report and the peer's speeds on one file, with a quarter of the experts on the GPU."""
        model = self.folder / "model.gguf"
        self.remove_peer_models()
        write(config, model)
        report = bench_path(
            self.options.tandem, model, *QUARTER, "--repeats", self.options.repeats, "--prompt-tokens", *lengths
        )
        self.keep({"model": write.__name__, "tandem": report})
        settings = [("-rtr", 1, "-p", 512), (*EARLY_UPLOADS, *batch(16384), *prompts(lengths))]  # as in peer_quarter()
        return report, best_of(self.peer_on(model, *PEER_QUARTER, *flags, "-n", 128) for flags in settings)

    def ceilings(self) -> Json:
        """A server does not report them, so a brief benchmark runs right before it. It is never reused."""
        return self._tandem(1, "--device", "cuda", "--decode-tokens", 0)

    def cut(self, gpu_share: float, *flags: object) -> Json:
        return self.tandem(CUT_LAYERS, "--device", "cuda", "--kt-gpu-experts-ratio", gpu_share, *flags)

    def traced(self) -> Json:
        return self.cut(0.25, "--routing", self.options.trace, "--prompt-tokens", 512, LONG_PROMPT)

    def all_on_gpu(self) -> Json:
        return self.cut(1, "--prompt-tokens", 512, 4096)

    def whole(self) -> Json:
        flags = ("--device", "cuda", "--routing", self.options.trace, "--prompt-tokens", 512, LONG_PROMPT)
        return self.tandem(self.config["num_hidden_layers"], *flags)

    def peer_cut(self, gpu_share: float, *flags: object) -> Speeds:
        cpu_layers = round(CUT_LAYERS * (1 - gpu_share))
        return self.peer(CUT_LAYERS, "-ngl", 99, *(("--n-cpu-moe", cpu_layers) if cpu_layers else ()), *flags)

    def peer_quarter(self) -> Speeds:
        """Repacked experts stay on the CPU, which suits decoding and short prompts. Longer ones upload them."""
        uploading = (*EARLY_UPLOADS, *batch(LADDER[-1]), *prompts(LADDER[4:]))
        settings = [("-rtr", 1, *prompts(LADDER[:6])), uploading]
        return best_of(self.peer_cut(0.25, *flags, "-n", 128) for flags in settings)

    def peer_all_on_gpu(self) -> Speeds:
        return self.peer_cut(1, "-p", 4096, "-n", 128)

    def peer_none_on_gpu(self) -> float | None:
        return self.peer_cut(0, "-rtr", 1, "-p", 0, "-n", 128).get(PEER_DECODE)

    def record(
        self,
        table: str,
        name: str,
        report: Json,
        work: Work = DECODE,
        peer: float | None = None,
        *,
        freetoken: float | None = None,
        layers: int | None = CUT_LAYERS,
        traced: bool = False,
        **more: float,
    ) -> None:
        """Records the speed of one row of `report`, which `work` names by its kind and its prompt's length."""
        row = row_of(report, *work)
        speed = row["tokens_per_s"]
        figures = {"tokens_per_s": speed, "of_floor": speed / row["floor_tokens_per_s"], "hit_share": row["hit_share"]}
        peers = {key: own for key, own in (("tokens_per_s", peer), ("freetoken_tokens_per_s", freetoken)) if own}
        figures |= more | ({"times_peer": speed / max(peers.values())} if peers else {})
        settings = {"layers": layers} if layers else {}
        self.recorder.record(table, name, report, figures, peers, "trace" if traced else "uniform", **settings)

    def record_family(self, name: str, report: Json, layers: int, peer: Speeds | None = None) -> None:
        self.record("family_decode", name, report, DECODE, (peer or {}).get(PEER_DECODE), layers=layers)
        self.record("family_prefill", name, report, PREFILL, (peer or {}).get(PREFILL), layers=layers)
