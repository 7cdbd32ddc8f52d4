"""Runs the engines that Tandem is compared with."""

import json
import os
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from tandem_runs import Json, output_of

Work = tuple[str, int]  # "prefill" or "decode", and the prompt's length
Speeds = dict[Work, float]  # tokens a second

PEER_DECODE = ("decode", 0)
# Without this, ik_llama.cpp uploads experts only for prompts of over a thousand tokens.
EARLY_UPLOADS = ("-cuda", "offload-batch-size=8")


def run_llama_bench(command: Sequence[object], **environment: str) -> list[Json]:
    output = output_of([*command, "-o", "json", "-fa", 1, "-fmoe", 1], os.environ | environment)
    results: list[Json] = json.JSONDecoder().raw_decode(output[output.index("[\n") :])[0]
    return results


def speeds_in(results: list[Json]) -> Speeds:
    return best_of(
        {("decode" if result["n_gen"] else "prefill", result["n_prompt"]): statistics.median(result["samples_ts"])}
        for result in results
    )


def best_of(runs: Iterable[Speeds]) -> Speeds:
    best: Speeds = {}
    for speeds in runs:
        best |= {work: max(speed, best.get(work, 0)) for work, speed in speeds.items()}
    return best


def prompts(lengths: Iterable[int]) -> tuple[str, str]:
    return "-p", ",".join(map(str, lengths))


def batch(tokens: int) -> tuple[object, ...]:
    return "-b", tokens, "-ub", tokens


def run_freetoken(driver: Path, repeats: int) -> list[Json]:
    """The driver is not a part of Tandem. docs/performance.md says what it must write."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "runs.json"
        output_of([driver, "--json", file, "--repeats", repeats])
        results: list[Json] = json.loads(file.read_text())
    return results


def freetoken_speed(results: list[Json], work: str, gpu_share: float) -> float | None:
    """At the best of the settings that were tried."""
    tried = [
        each for each in results if (each["work"], each.get("setting", {}).get("ratio", 0.25)) == (work, gpu_share)
    ]
    return max((statistics.median(each["runs"]) for each in tried), default=None)
