#!/usr/bin/env python3
"""Measures what lookups gain on the CPU while a model with real weights gives back a file, and writes prose."""

import argparse
import json
import statistics
import time
import urllib.request
from pathlib import Path

from guess_accuracy import PROMPTS
from results import Recorder, add_results_arguments
from tandem_runs import ROOT, Json, add_tandem_arguments, bench_path, serve

FILE = "".join((ROOT / "benchmarks" / "random_gguf.py").read_text().splitlines(keepends=True)[:100])
OPENING = "```python\n" + FILE[: FILE.index("\n")]
EDIT = f"```python\n{FILE}```\n\nGive back this whole file, with ALIGNMENT changed from 32 to 64."
# A small model would rather talk about a file than give it back, so its reply is begun for it.
WORK: dict[str, Json] = {
    "a file of 100 lines given back": {
        "messages": [{"role": "user", "content": EDIT}, {"role": "assistant", "content": OPENING}],
        "continue_final_message": True,
        "max_tokens": 1200,
    },
    "prose": {"messages": [{"role": "user", "content": PROMPTS["Prose"][1]}], "max_tokens": 300},
}


def decode_speed(url: str, body: Json) -> float:
    """The first request leaves the prompt in the prefix cache, and the second times what is left of it."""
    times, tokens = [], 0
    for limit in (1, 1, body["max_tokens"]):
        data = json.dumps(body | {"max_tokens": limit, "temperature": 0}).encode()
        request = urllib.request.Request(f"{url}/v1/chat/completions", data, {"Content-Type": "application/json"})
        start = time.perf_counter()
        with urllib.request.urlopen(request) as reply:
            tokens = json.load(reply)["usage"]["completion_tokens"]
        times.append(time.perf_counter() - start)
    return (tokens - 1) / (times[2] - times[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("name", help="of that model, for the table")
    add_tandem_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()

    report = bench_path(options.tandem, options.model, "--device", "cpu", "--prompt-tokens", 16, "--repeats", 1)
    flags = ("--model", options.model, "--load-format", "auto", "--device", "cpu")
    for work, body in WORK.items():
        speeds = []
        for algorithm in ("NONE", "NGRAM") * options.repeats:
            with serve(options.tandem, *flags, algorithm=algorithm) as (url, _):
                speeds.append(decode_speed(url, body))
        plain, drafted = statistics.median(speeds[::2]), statistics.median(speeds[1::2])
        figures = {"tokens_per_s": drafted, "plain_tokens_per_s": plain, "of_plain": drafted / plain}
        Recorder(options).record("lookups", f"{options.name}, {work}", report, figures, None, "sampled")


if __name__ == "__main__":
    main()
