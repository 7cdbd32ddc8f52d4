"""Runs Tandem on random weights of a model's shapes."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("TANDEM_TEST_DATA", ROOT.parent / "shared" / "data"))
NVFP4 = {"quant_algo": "NVFP4"}


def weight_scheme(**weights: object) -> Json:
    """A quantization_config of compressed-tensors."""
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def add_tandem_arguments(parser: argparse.ArgumentParser) -> None:
    binary = Path(os.environ.get("TANDEM_BUILD", ROOT / "build")) / "tandem"
    parser.add_argument("--tandem", type=Path, default=binary, help="Tandem's binary")
    parser.add_argument("--repeats", type=int, default=3)


def add_peer_arguments(parser: argparse.ArgumentParser) -> None:
    config = DATA / "deepseek-v4-flash" / "config.json"
    parser.add_argument("--config", type=Path, default=config, help="DeepSeek-V4-Flash's config.json")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="of the peer")


def read_config(path: Path) -> Json:
    try:
        config: Json = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {path} ({error}); give the model's published config.json")
    return config


def output_of(command: Sequence[object], environment: Mapping[str, str] | None = None) -> str:
    """Shows the command, and its log only if it fails."""
    words = [str(word) for word in command]
    print("+", *words, file=sys.stderr, flush=True)
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace", env=environment, check=False)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{result.stderr[-2000:]}\n{words[0]} ended with status {result.returncode}")
    return result.stdout


def bench_path(binary: Path, model: Path, *flags: object) -> Json:
    report: Json = json.loads(output_of([binary, "bench", "--model", model, "--json", *flags]))
    return report


def bench(binary: Path, config: Json, *flags: object) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        return bench_path(binary, Path(folder), "--load-format", "dummy", *flags)


@contextmanager
def serve(binary: Path, *flags: object, algorithm: str = "NONE") -> Iterator[tuple[str, int]]:
    """Gives the URL and process id of a server with random weights. Drafts are off, as those fall into loops."""
    drafts = ("--speculative-algorithm", algorithm)
    command = [str(word) for word in (binary, "serve", "--load-format", "dummy", "--port", 0, *drafts, *flags)]
    with tempfile.NamedTemporaryFile("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (ready := re.search(r"curl (http://[^/]+)", Path(log.name).read_text(errors="replace"))):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text(errors="replace"))
                time.sleep(0.1)
            yield ready[1], process.pid
        finally:
            process.terminate()


def row_of(report: Json, work: str, prompt_tokens: int) -> Json:
    rows: list[Json] = report["rows"]
    return next(row for row in rows if (row["work"], row["prompt_tokens"]) == (work, prompt_tokens))


def expert_read_rate(report: Json, row: Json) -> Json:
    """How fast the CPU's expert kernels read their weights in one row of a report."""
    rate = row["cpu_expert_bytes_per_s"]
    return {"gb_per_s": rate / 1e9, "of_ram": rate / report["ceilings"]["ram_bytes_per_s"]}
