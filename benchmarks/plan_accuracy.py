#!/usr/bin/env python3
"""Compares `tandem plan` with a running server and `tandem bench`, on random weights, and updates the results file.

Exits with 1 if a plan, given a tenth less RAM than it asked for, neither shrinks to fit nor refuses with figures.
Nothing else may use the GPU meanwhile. Flags that it does not know go to Tandem.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import urllib.request
from pathlib import Path

from results import Recorder, add_results_arguments
from tandem_runs import DATA, NVFP4, Json, add_tandem_arguments, bench_path, output_of, read_config, row_of, serve

# The server then uses all the attention state that was planned. A prefix cache would take its RAM only as it fills.
LIMITS = ("--max-total-tokens", 1024, "--max-running-requests", 1, "--disable-radix-cache")
PROMPT_TOKENS = 1000
MEMORIES = {"ram_bytes": "RAM", "gpu_bytes": "GPU memory"}
FAMILIES: dict[str, tuple[str, Json]] = {
    "DeepSeek-V4-Flash": ("deepseek-v4-flash/config.json", {}),
    "MiniMax-M2 in FP8": ("minimax-m2/config.json", {}),
    "GLM-4.5 in NVFP4": (
        "glm-4.5/config.reconstructed.json",
        {"first_k_dense_replace": 1, "quantization_config": NVFP4},
    ),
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


def compare(family: str, folder: Path, more: list[str], options: argparse.Namespace, recorder: Recorder) -> None:
    binary = options.tandem
    flags = ["--model", folder, *LIMITS, *more]

    def plan(*machine: object) -> Json:
        as_served = ("--load-format", "dummy", "--speculative-algorithm", "NONE", *flags)
        report: Json = json.loads(output_of([binary, "plan", "--json", *as_served, *machine]))
        return report

    planned = plan()
    if not planned["fits"]:
        sys.exit(f"{planned['refusal']}; lower --layers")
    used = served_memory(binary, flags, planned["gpu_bytes"] > 0)
    timing = ("--load-format", "dummy", "--decode-tokens", 64, "--repeats", options.repeats)
    report = bench_path(binary, folder, *timing, *more)

    def record(table: str, what: str, unit: str, expected: float, measured: float, repeats: int | None) -> None:
        figures = {f"planned_{unit}": expected, f"measured_{unit}": measured, f"{unit}_error": expected / measured - 1}
        settings = {"repeats": repeats, "layers": options.layers, "flags": " ".join(more)}
        recorder.record(table, f"{family}, {what}", report, figures, **settings)

    for memory, size in used.items():
        record("plan_memory", MEMORIES[memory], "gb", planned[memory] / 1e9, size / 1e9, None)
    decode, prefill = (row_of(report, work, 512)["tokens_per_s"] for work in ("decode", "prefill"))
    record("plan_speed", "decode", "tokens_per_s", planned["uniform_decode_tokens_per_s"], decode, options.repeats)
    record("plan_speed", "prefill 512", "tokens_per_s", planned["prefill"][0]["tokens_per_s"], prefill, options.repeats)

    budget = 0.9 * planned["ram_bytes"]
    tight = plan("--ram", budget / 2**30)
    sound = tight["ram_bytes"] <= budget if tight["fits"] else len(re.findall(r"[\d.]+ [GM]B", tight["refusal"])) >= 2
    if not sound:
        sys.exit(f"{family}: with {budget / 1e9:.2f} GB of RAM, the plan neither fits nor refuses with figures")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with the families' configs")
    parser.add_argument("--layers", type=int, default=12)
    add_tandem_arguments(parser)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    add_results_arguments(parser)
    options, more = parser.parse_known_args()

    recorder = Recorder(options)
    for family in options.families:
        file, changes = FAMILIES[family]
        with tempfile.TemporaryDirectory() as folder:
            config = read_config(options.data / file) | {"num_hidden_layers": options.layers, **changes}
            (Path(folder) / "config.json").write_text(json.dumps(config))
            compare(family, Path(folder), more, options, recorder)


if __name__ == "__main__":
    main()
