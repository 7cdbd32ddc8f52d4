#!/usr/bin/env python3
"""Holds `tandem plan` against a running server and `tandem bench`, for three families cut to fit, with random weights.

Exits with 1 if memory is off by over 5%, decoding by over 25%, or a budget that is a tenth too small is mishandled.
Nothing else may use the GPU meanwhile. Flags that it does not know go to Tandem.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from tandem_runs import DATA, NVFP4, Json, add_tandem_arguments, bench_path, output_of, read_config, row_of, serve

# The server then uses all the attention state that was planned. A prefix cache would take its RAM only as it fills.
LIMITS = ("--max-total-tokens", 1024, "--max-running-requests", 1, "--disable-radix-cache")
PROMPT_TOKENS = 1000
FAMILIES: dict[str, tuple[str, Json]] = {
    "DeepSeek-V4-Flash": ("deepseek-v4-flash/config.json", {}),
    "MiniMax-M2": ("minimax-m2/config.json", {}),
    "GLM-4.5": ("glm-4.5/config.reconstructed.json", {"first_k_dense_replace": 1, "quantization_config": NVFP4}),
}


def gpu_bytes_in_use() -> int:
    return (
        sum(map(int, output_of(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]).split()))
        << 20
    )


def served_memory(binary: Path, flags: list[object], on_gpu: bool) -> dict[str, int]:
    before = gpu_bytes_in_use() if on_gpu else 0
    with serve(binary, *flags) as (url, pid):
        prompt = random.Random(1).choices(range(500), k=PROMPT_TOKENS)
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 16, "ignore_eos": True}}
        urllib.request.urlopen(url + "/generate", json.dumps(body).encode()).close()
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        used = {"ram_bytes": int(status["VmHWM"].split()[0]) << 10}
        return used | ({"gpu_bytes": gpu_bytes_in_use() - before} if on_gpu else {})


def rows_for(binary: Path, folder: Path, more: list[object], repeats: int) -> Iterator[tuple[str, bool]]:
    flags = ["--model", folder, *LIMITS, *more]

    def plan(*machine: object) -> Json:
        report: Json = json.loads(output_of([binary, "plan", "--load-format", "dummy", "--json", *flags, *machine]))
        return report

    def row(what: str, planned: float, measured: float, limit: float) -> tuple[str, bool]:
        error = planned / measured - 1
        return f"{what} | {planned:.2f} | {measured:.2f} | {error:+.1%}", abs(error) <= limit

    planned = plan()
    if not planned["fits"]:
        sys.exit(f"{planned['refusal']}; lower --layers")
    for name, used in served_memory(binary, flags, planned["gpu_bytes"] > 0).items():
        yield row(f"{name[:3].upper()}, GB", planned[name] / 1e9, used / 1e9, 0.05)
    report = bench_path(binary, folder, "--load-format", "dummy", "--decode-tokens", 64, "--repeats", repeats, *more)
    yield row(
        "Decode, tokens/s", planned["uniform_decode_tokens_per_s"], row_of(report, "decode", 512)["tokens_per_s"], 0.25
    )
    yield row(
        "Prefill 512 (no target)",
        planned["prefill"][0]["tokens_per_s"],
        row_of(report, "prefill", 512)["tokens_per_s"],
        99,
    )

    budget = 0.9 * planned["ram_bytes"]
    tight = plan("--ram", budget / 2**30)
    sound = tight["ram_bytes"] <= budget if tight["fits"] else len(re.findall(r"[\d.]+ [GM]B", tight["refusal"])) >= 2
    yield f"A tenth less RAM | {'a smaller plan' if tight['fits'] else 'a refusal'} | | ", sound


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with the families' configs")
    parser.add_argument("--layers", type=int, default=12)
    add_tandem_arguments(parser)
    options, more = parser.parse_known_args()

    missed = False
    print("| Model | | Planned | Measured | Off by | |\n|---|---|---|---|---|---|")
    for name, (file, changes) in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            config = read_config(options.data / file) | {"num_hidden_layers": options.layers, **changes}
            (Path(folder) / "config.json").write_text(json.dumps(config))
            for text, met in rows_for(options.tandem, Path(folder), list(more), options.repeats):
                print(f"| {name} | {text} | {'' if met else 'MISSED'} |", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
