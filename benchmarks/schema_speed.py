#!/usr/bin/env python3
"""Times served decoding with and without a JSON schema, on random weights, and updates the results file.

A schema changes which tokens are drawn, and so what an expert cache would hit. So the placements have no cache: with
none of the experts on the GPU, or with all, a step costs the same whatever its tokens are.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from results import Recorder, add_results_arguments
from tandem_runs import DATA, Json, add_tandem_arguments, bench, read_config, serve

PLACEMENTS = {0: "None on the GPU", 1: "All on the GPU"}  # by the share of the experts on the GPU
RECORD: dict[str, Json] = {"id": {"type": "integer", "minimum": 0, "maximum": 9999}, "kind": {"enum": ["cat", "dog"]}}


def endless(**properties: Json) -> Json:
    record = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": record, "minItems": 100}


SCHEMAS = {
    "free strings": endless(text={"type": "string"}),
    "numbers and enums": endless(**RECORD),
    "strings of up to 60 characters": endless(name={"type": "string", "maxLength": 60}, **RECORD),
}


def seconds_for(url: str, tokens: int, schema: Json | None) -> float:
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "json_schema": schema}
    body = json.dumps({"input_ids": [100], "sampling_params": sampling}).encode()
    start = time.perf_counter()
    with urllib.request.urlopen(url + "/generate", body) as response:
        reply = json.load(response)
    seconds = time.perf_counter() - start
    if len(reply["output_ids"]) != tokens or (schema and not re.match(r'\[\s*\{\s*"', reply["text"])):
        sys.exit(f"the output ended early, or does not follow the schema: {reply['text'][:200]!r}")
    return seconds


def measure(url: str, tokens: int, repeats: int) -> dict[str, Json]:
    """The figures for no schema, and for each schema."""
    first_use = {name: seconds_for(url, 40, schema) for name, schema in SCHEMAS.items()}
    compiling = {name: first - seconds_for(url, 40, SCHEMAS[name]) for name, first in first_use.items()}
    turns = {"no schema": None, **SCHEMAS}
    rounds = [{name: seconds_for(url, tokens, schema) for name, schema in turns.items()} for _ in range(repeats)]
    figures = {name: {"tokens_per_s": tokens / statistics.median(times[name] for times in rounds)} for name in turns}
    for name in SCHEMAS:
        # Compared within a round, so that a drift in the machine's speed cancels.
        cost = 1 - statistics.median(times["no schema"] / times[name] for times in rounds)
        figures[name] |= {"cost": cost, "compile_seconds": compiling[name]}
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json of the model's size")
    parser.add_argument("--config", type=Path, default=DATA / "deepseek-v4-flash" / "config.json")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--gpu-shares", type=int, nargs="+", choices=PLACEMENTS, default=list(PLACEMENTS))
    parser.add_argument("--tokens", type=int, default=200)
    add_tandem_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()

    recorder = Recorder(options)
    settings = {"layers": options.layers, "tokens": options.tokens}
    with tempfile.TemporaryDirectory() as folder:
        config = read_config(options.config) | {"num_hidden_layers": options.layers}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        for share in options.gpu_shares:
            placement = ("--kt-gpu-experts-ratio", share)
            # A server does not report the ceilings, so a brief benchmark measures them first.
            report = bench(options.tandem, config | {"num_hidden_layers": 1}, "--decode-tokens", 0, "--repeats", 1)
            flags = ["--model", folder, "--tokenizer-path", options.tokenizer, *placement]
            with serve(options.tandem, *flags, "--context-length", 4096) as (url, _):
                measured = measure(url, options.tokens, options.repeats)
            for name, figures in measured.items():
                recorder.record("schemas", f"{PLACEMENTS[share]}, {name}", report, figures, None, "sampled", **settings)


if __name__ == "__main__":
    main()
