#!/usr/bin/env python3
"""Times served decoding with and without a JSON schema, on random weights. Exits with 1 if a schema costs 5% or more.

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

from tandem_runs import DATA, Json, add_tandem_arguments, read_config, serve

MOST_COST = 0.05
RECORD: dict[str, Json] = {"id": {"type": "integer", "minimum": 0, "maximum": 9999}, "kind": {"enum": ["cat", "dog"]}}


def endless(**properties: Json) -> Json:
    record = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "array", "items": record, "minItems": 100}


SCHEMAS = {
    "free strings": endless(text={"type": "string"}),
    "numbers and enums": endless(**RECORD),
    "strings of up to 60": endless(name={"type": "string", "maxLength": 60}, **RECORD),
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer", type=Path, help="a folder with a tokenizer.json of the model's size")
    parser.add_argument("--config", type=Path, default=DATA / "deepseek-v4-flash" / "config.json")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--gpu-shares", type=int, nargs="+", choices=(0, 1), default=[0, 1])
    parser.add_argument("--tokens", type=int, default=200)
    add_tandem_arguments(parser)
    options = parser.parse_args()

    missed = False
    print("| Experts on the GPU | Schema | Tokens/s | Without | Cost | Compiled in |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        config = read_config(options.config) | {"num_hidden_layers": options.layers}
        (Path(folder) / "config.json").write_text(json.dumps(config))
        for share in options.gpu_shares:
            flags = ["--model", folder, "--tokenizer-path", options.tokenizer, "--kt-gpu-experts-ratio", share]
            with serve(options.tandem, *flags, "--context-length", 4096) as (url, _):
                first_use = {name: seconds_for(url, 40, schema) for name, schema in SCHEMAS.items()}
                compiling = {name: first - seconds_for(url, 40, SCHEMAS[name]) for name, first in first_use.items()}
                turns = [None, *SCHEMAS.values()]
                rounds = [[seconds_for(url, options.tokens, turn) for turn in turns] for _ in range(options.repeats)]
            plain = options.tokens / statistics.median(times[0] for times in rounds)
            for turn, name in enumerate(SCHEMAS, 1):
                # Within a round, so that a drift in the machine's speed cancels.
                cost = 1 - statistics.median(times[0] / times[turn] for times in rounds)
                speed = options.tokens / statistics.median(times[turn] for times in rounds)
                print(f"| {share:.0%} | {name} | {speed:.1f} | {plain:.1f} | {cost:.1%} | {compiling[name]:.2f} s |")
                missed |= cost >= MOST_COST
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
