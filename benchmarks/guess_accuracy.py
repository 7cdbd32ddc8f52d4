#!/usr/bin/env python3
"""Measures how many guessed picks are right while a model with real weights writes prose and code."""

import argparse
import json
import re
import urllib.request
from pathlib import Path

from results import Recorder, add_results_arguments
from tandem_runs import Json, add_tandem_arguments, bench_path, serve

PROMPTS = {
    "Prose": [
        "Explain to a newcomer why cities grew up along rivers.",
        "Write a short story about a lighthouse keeper who loses the key.",
        "Compare living in a village with living in a capital.",
        "What happens in the body during a long run?",
    ],
    "Code": [
        "Write a Python class for an LRU cache, with tests.",
        "Write a C++ function that merges two sorted linked lists.",
        "Write a JavaScript function that debounces another, and show its use.",
        "Write a shell script that finds duplicate files by their hashes.",
    ],
}


def count_guesses(url: str) -> dict[str, float]:
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        lines = re.findall(r'tandem:expert_guesses_total\{.*outcome="(\w+)".*\} (\S+)', reply.read().decode())
    return {outcome: float(count) for outcome, count in lines}


def measure(url: str, prompts: list[str]) -> Json:
    before = count_guesses(url)
    for prompt in prompts:
        body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 256, "temperature": 0}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        urllib.request.urlopen(request).close()
    right, wrong = (count_guesses(url)[outcome] - before[outcome] for outcome in ("right", "wrong"))
    return {"guesses": right + wrong, "right_share": right / (right + wrong)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder or GGUF file of a mixture of experts")
    parser.add_argument("name", help="of that model, for the table")
    add_tandem_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()
    options.repeats = 1  # the replies are greedy

    flags = ("--device", "cpu", "--guess-depth", 1)
    # A server does not report its machine, so a brief benchmark does.
    report = bench_path(options.tandem, options.model, *flags, "--prompt-tokens", 16, "--repeats", 1)
    with serve(options.tandem, "--model", options.model, "--load-format", "auto", *flags) as (url, _):
        for kind, prompts in PROMPTS.items():
            figures = measure(url, prompts)
            Recorder(options).record("guesses", f"{options.name}, {kind.lower()}", report, figures, None, "sampled")


if __name__ == "__main__":
    main()
