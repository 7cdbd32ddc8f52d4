"""The rows of speed_table.py for the families since GLM-5, each cut to a few layers that keep its rhythm."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from long_prompt_rows import ALL_ON_GPU, prefill_of, record
from qwen35_gguf import write_qwen35
from speed_runs import CUT_LAYERS, DECODE, LONG_PROMPT, PREFILL, QUARTER, Runs
from tandem_runs import DATA, Json, read_config, row_of

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
SHORT_PROMPT = 4096
TABLE_BYTES = 20 * 10**9


class Cut(NamedTuple):
    name: str
    file: str
    layers: int
    changes: Json

    def config(self) -> Json:
        whole = read_config(DATA / self.file)
        text = whole.get("text_config", whole)
        by_layer = {key: text[key][: self.layers] for key in ("layer_types", "indexer_types") if key in text}
        text.pop("mlp_layer_types", None)
        text |= by_layer | {"num_hidden_layers": self.layers} | self.changes
        return whole


V41_RHYTHM = {
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 4, 6],
    "candidate_source_layer_id": 4,
    "engram_layer_ids": [1],
}
ONE_DENSE = {"first_k_dense_replace": 1}
CUTS = {
    "glm5": Cut("GLM-5.3, FP8", "glm-5/config.5.3-fp8.json", 5, ONE_DENSE),
    "kimi": Cut("Kimi-K2.5, INT4", "kimi-k2.5/config.json", 5, {}),
    "v4_pro": Cut("DeepSeek-V4-Pro, MXFP4", "deepseek-v4-pro/config.json", 4, {}),
    "qwen35": Cut("Qwen3.5-122B, FP8", "qwen3.5/config.122b-a10b.json", CUT_LAYERS, {"quantization_config": FP8}),
    "flash_next": Cut("Qwen3.8-Flash-Next, BF16", "qwen3.8-flash-next/config.json", 8, {}),
    "glm_flash": Cut("GLM-5.3-Flash, FP8", "glm-5.3-flash/config.json", 8, ONE_DENSE),
    "v41": Cut("DeepSeek-V4.1-Flash, MXFP4", "deepseek-v4.1-flash/config.json", 8, V41_RHYTHM),
}


def quarter_on_gpu(cut: Cut, runs: Runs) -> None:
    runs.record_family(cut.name, runs.other_model(cut.name, cut.config(), *QUARTER), cut.layers)


def long_prompt(cut: Cut, runs: Runs) -> None:
    report = runs.other_model(cut.name, cut.config(), *ALL_ON_GPU, *prefill_of(SHORT_PROMPT, LONG_PROMPT))
    short, long = (row_of(report, "prefill", tokens)["tokens_per_s"] for tokens in (SHORT_PROMPT, LONG_PROMPT))
    runs.record("family_long", cut.name, report, ("prefill", LONG_PROMPT), layers=cut.layers, of_short=long / short)


def qwen35_q4_k(runs: Runs) -> None:
    name = "Qwen3.5-122B, Q4_K"
    report, peer = runs.on_gguf(write_qwen35, CUTS["qwen35"].config()["text_config"], 512, LONG_PROMPT)
    runs.record_family(name, report, CUT_LAYERS, peer)
    record(runs, f"{name}, 25% on the GPU", report, LONG_PROMPT, CUT_LAYERS, peer.get(("prefill", LONG_PROMPT)))


def fill_with_noise(path: Path) -> None:
    """Blocks that were never written would be read without asking the disk."""
    piece = os.urandom(10**8)
    with path.open("wb") as file:
        for _ in range(TABLE_BYTES // len(piece)):
            file.write(piece)
        os.fsync(file.fileno())


def cold_table(runs: Runs) -> None:
    file = runs.options.table_file
    if not file.exists():
        fill_with_noise(file)
    for cut in (CUTS["flash_next"], CUTS["v41"]):
        warm, cold = (
            runs.other_model(cut.name, cut.config(), *QUARTER, *flags) for flags in ((), ("--table-file", file))
        )
        kept = row_of(cold, *DECODE)["tokens_per_s"] / row_of(warm, *DECODE)["tokens_per_s"]
        prefill = row_of(cold, *PREFILL)["tokens_per_s"]
        runs.record("cold_table", cut.name, cold, layers=cut.layers, cost=1 - kept, prefill_tokens_per_s=prefill)


ROWS: dict[str, Callable[[Runs], None]] = {
    **{key: partial(quarter_on_gpu, cut) for key, cut in CUTS.items()},
    **{f"long_{key}": partial(long_prompt, cut) for key, cut in CUTS.items()},
    "qwen35_q4_k": qwen35_q4_k,
    "cold_table": cold_table,
}
