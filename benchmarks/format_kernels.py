#!/usr/bin/env python3
"""Times each format's CPU expert kernels on one token, beside RAM's ceiling, and updates the results file.

The experts have MiniMax-M2's shapes, and are too many for any processor's cache. The times include preparing the
activations and summing the outputs.
"""

import argparse
import tempfile
from pathlib import Path

from minimax_gguf import write_minimax
from random_gguf import QUANTISED_KINDS
from results import Recorder, add_results_arguments
from tandem_runs import NVFP4, Json, add_tandem_arguments, bench, bench_path, expert_read_rate, row_of, weight_scheme

CONFIG = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "head_dim": 128,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "max_position_embeddings": 4096,
    "num_attention_heads": 2,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 8,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-6,
    "rope_theta": 5000000,
    "rotary_dim": 64,
    "vocab_size": 1024,
}
QUANTIZATIONS: dict[str, Json] = {
    "MXFP4": weight_scheme(num_bits=4, type="float", group_size=32),
    "NVFP4": NVFP4,
    "FP8": {"quant_method": "fp8"},
    "INT4": weight_scheme(num_bits=4, type="int", group_size=32),
    "FP8_PERCHANNEL": weight_scheme(num_bits=8, type="float", strategy="channel"),
    "AMXINT4": {},
    "AMXINT8": {},
    "BF16": {},
}
FORMATS = list(QUANTIZATIONS | dict.fromkeys(QUANTISED_KINDS))


def measure(name: str, options: argparse.Namespace) -> Json:
    config = CONFIG | {"num_local_experts": options.experts}
    flags = ["--device", "cpu", "--prompt-tokens", 8, "--decode-tokens", 32, "--repeats", options.repeats]
    if name in QUANTIZATIONS:
        method = ["--kt-method", name] if name.startswith("AMX") else []
        return bench(options.tandem, config | {"quantization_config": QUANTIZATIONS[name]}, *flags, *method)
    with tempfile.TemporaryDirectory(dir=options.work_dir) as folder:
        write_minimax(config, Path(folder) / "model.gguf", name)
        return bench_path(options.tandem, Path(folder) / "model.gguf", *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--experts", type=int, default=48, help="in each of 8 layers")
    parser.add_argument("--work-dir", type=Path, help="for GGUF files of up to 6 GB")
    add_tandem_arguments(parser)
    add_results_arguments(parser)
    options = parser.parse_args()

    recorder = Recorder(options)
    for name in options.formats:
        report = measure(name, options)
        row = row_of(report, "decode", 8)
        seconds = row["cpu_expert_seconds"] / row["tokens"] / CONFIG["num_hidden_layers"] / 8
        figures = {"microseconds": 1e6 * seconds} | expert_read_rate(report, row)
        recorder.record("formats", name, report, figures, experts=options.experts)


if __name__ == "__main__":
    main()
