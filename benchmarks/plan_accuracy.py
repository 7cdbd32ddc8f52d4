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

from family_rows import CUTS, Cut
from results import Recorder, add_results_arguments
from tandem_runs import Json, add_tandem_arguments, bench_path, output_of, row_of, serve

# The server then uses all the attention state that was planned. A prefix cache would take its RAM only as it fills.
LIMITS = ("--max-total-tokens", 1024, "--max-running-requests", 1, "--disable-radix-cache")
PROMPT_TOKENS = 1000
MEMORIES = {"ram_bytes": "RAM", "gpu_bytes": "GPU memory"}
HELD_OUT = ["qwen35", "kimi", "glm_flash"]  # the estimate's constants were fitted to other families
PREFILLS = (512, 4096, 32768)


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


def compare(cut: Cut, folder: Path, more: list[str], options: argparse.Namespace, recorder: Recorder) -> None:
    binary = options.tandem
    flags = ["--model", folder, *LIMITS, *more]

    def plan(*given: object) -> Json:
        as_served = ("--load-format", "dummy", "--speculative-algorithm", "NONE")
        report: Json = json.loads(output_of([binary, "plan", "--json", *as_served, *given]))
        return report

    planned = plan(*flags)
    if not planned["fits"]:
        sys.exit(f"{planned['refusal']}; lower --layers")
    used = served_memory(binary, flags, planned["gpu_bytes"] > 0)
    timing = ("--prompt-tokens", *PREFILLS, "--decode-tokens", 64, "--repeats", options.repeats)
    speeds = plan("--model", folder, *more)
    report = bench_path(binary, folder, "--load-format", "dummy", *timing, *more)

    def record(table: str, what: str, unit: str, expected: float, measured: float, repeats: int | None) -> None:
        figures = {f"planned_{unit}": expected, f"measured_{unit}": measured, f"{unit}_error": expected / measured - 1}
        settings: Json = {"repeats": repeats, "layers": cut.layers, "flags": " ".join(more)}
        recorder.record(table, f"{cut.name}, {what}", report, figures, **settings)

    for memory, size in used.items():
        record("plan_memory", MEMORIES[memory], "gb", planned[memory] / 1e9, size / 1e9, None)
    expected = {("decode", 512): speeds["uniform_decode_tokens_per_s"]}
    expected |= {("prefill", each["prompt_tokens"]): each["tokens_per_s"] for each in speeds["prefill"]}
    for work, tokens in [("decode", 512), *(("prefill", tokens) for tokens in PREFILLS)]:
        what = work if work == "decode" else f"{work} {tokens:,}"
        measured = row_of(report, work, tokens)["tokens_per_s"]
        record("plan_speed", what, "tokens_per_s", expected[work, tokens], measured, options.repeats)

    budget = 0.9 * planned["ram_bytes"]
    tight = plan(*flags, "--ram", budget / 2**30)
    sound = tight["ram_bytes"] <= budget if tight["fits"] else len(re.findall(r"[\d.]+ [GM]B", tight["refusal"])) >= 2
    if not sound:
        sys.exit(f"{cut.name}: with {budget / 1e9:.2f} GB of RAM, the plan neither fits nor refuses with figures")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--layers", type=int, help="by default, as in the table of families")
    add_tandem_arguments(parser)
    parser.add_argument("--families", nargs="+", choices=CUTS, default=HELD_OUT)
    add_results_arguments(parser)
    options, more = parser.parse_known_args()

    recorder = Recorder(options)
    for family in options.families:
        cut = CUTS[family]._replace(layers=options.layers or CUTS[family].layers)
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "config.json").write_text(json.dumps(cut.config()))
            compare(cut, Path(folder), more, options, recorder)


if __name__ == "__main__":
    main()
