"""The rows of speed_table.py that show what a decode step's own kernels and its guesses are worth."""

import statistics
from collections.abc import Callable

from long_prompt_rows import ALL_ON_GPU
from peers import PEER_DECODE
from sampling_speed import SAMPLINGS, measure_sampling
from speed_runs import CUT_LAYERS, DECODE, PEER_TENTH, Runs
from tandem_runs import Json, row_of

STREAMS = (16, 32, 33, 64)


def decode_tenth(runs: Runs) -> None:
    report = runs.cut(0.1, "--routing", runs.options.trace)
    peer = runs.peer(CUT_LAYERS, *PEER_TENTH, "-rtr", 1, "-p", 0, "-n", 128).get(PEER_DECODE)
    runs.record("decode", "10% on the GPU, trace", report, DECODE, peer, traced=True)


def family_on_gpu(runs: Runs, name: str, config: Json) -> None:
    report = runs.other_model(name, config, *ALL_ON_GPU)
    runs.record("all_on_gpu", name, report, layers=config["num_hidden_layers"])


def minimax_on_gpu(runs: Runs) -> None:
    family_on_gpu(runs, "MiniMax-M2.1, FP8", runs.minimax_config())


def glm_on_gpu(runs: Runs) -> None:
    family_on_gpu(runs, "GLM-4.5, NVFP4", runs.glm_config())


def many_sequences(runs: Runs) -> None:
    report = runs.cut(1, "--batch-sizes", *STREAMS, "--prompt-tokens", 64, "--decode-tokens", 24)
    for count in STREAMS:
        own = report | {"rows": [row for row in report["rows"] if row["batch"] == count]}
        runs.record("all_on_gpu", f"DeepSeek-V4-Flash, {count} sequences", own, ("decode", 64))


def sampling(runs: Runs) -> None:
    config = runs.config | {"num_hidden_layers": CUT_LAYERS}
    report = runs.ceilings()
    rounds = measure_sampling(runs.options.tandem, config, runs.options.repeats, *ALL_ON_GPU)
    for name in SAMPLINGS:
        figures = {"tokens_per_s": statistics.median(speeds[name] for speeds in rounds)}
        if name != "Greedy":
            figures["cost"] = statistics.median(1 - speeds[name] / speeds["Greedy"] for speeds in rounds)
        runs.recorder.record("sampling", name, report, figures, None, "sampled", layers=CUT_LAYERS)


def guesses(runs: Runs) -> None:
    traced = ("--routing", runs.options.trace, "--prompt-tokens", 512)
    reports = {
        "None": runs.cut(0.25, *traced, "--guess-depth", 0),
        "75% right": runs.traced(),
        "All wrong": runs.cut(0.25, *traced, "--right-guesses", 0),
    }
    for name, report in reports.items():
        gain = row_of(report, *DECODE)["tokens_per_s"] / row_of(reports["None"], *DECODE)["tokens_per_s"]
        runs.record("guessing", name, report, traced=True, of_none=gain)


ROWS: list[Callable[[Runs], None]] = [decode_tenth, minimax_on_gpu, glm_on_gpu, many_sequences, sampling, guesses]
