#!/usr/bin/env python3
"""Renders the results file into docs/performance.md, between each `<!-- table NAME -->` and `<!-- end -->`."""

import argparse
import re
import string
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from results import RESULTS, Row, read_rows
from tandem_runs import ROOT

PAGE = ROOT / "docs" / "performance.md"
MARKED = re.compile(r"(<!-- table (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
CEILING_NAMES = {"ram": "RAM", "pcie": "PCIe", "both_pipes": "both at once", "gpu": "GPU memory"}

Style = Callable[[Any], str]
WHOLE: Style = "{:,.0f}".format
TENTHS: Style = "{:,.1f}".format
HUNDREDTHS: Style = "{:,.2f}".format
PERCENT: Style = "{:.0%}".format


def speed(value: float) -> str:
    return WHOLE(value) if value >= 100 else TENTHS(value)


class Column(NamedTuple):
    heading: str
    key: str  # a field of Row, or a field and a key in it, such as "peer.tokens_per_s"
    style: Style = str

    def cell(self, row: Row) -> str:
        part, _, key = self.key.partition(".")
        value = getattr(row, part).get(key) if key else getattr(row, part)
        return "" if value is None else self.style(value)


def planned(key: str, style: Style, error_style: Style) -> list[Column]:
    return [
        Column("Planned", f"figures.planned_{key}", style),
        Column("Measured", f"figures.measured_{key}", style),
        Column("Off by", f"figures.{key}_error", error_style),
    ]


LAYERS = Column("Layers", "settings.layers")
SPEED = Column("Tokens/s", "figures.tokens_per_s", speed)
TIMES_PEER = Column("Times as fast", "figures.times_peer", HUNDREDTHS)
OF_FLOOR = Column("Of the floor's speed", "figures.of_floor", PERCENT)
PEERS = [Column("ik_llama.cpp", "peer.tokens_per_s", speed), Column("FreeToken", "peer.freetoken_tokens_per_s", speed)]
BESIDE_PEER = [SPEED, *PEERS, TIMES_PEER, OF_FLOOR]
MICROSECONDS = Column("µs an expert", "figures.microseconds", WHOLE)
READ_RATE = [Column("GB/s", "figures.gb_per_s", WHOLE), Column("Of RAM's ceiling", "figures.of_ram", PERCENT)]
WORK, MODEL = Column("Work", "name"), Column("Model", "name")
PLACED_MODEL, PROMPT = Column("Model, and experts", "name"), Column("Prompt tokens", "figures.prompt_tokens", WHOLE)

WITH_DRAFTS = [
    SPEED,
    Column("Without", "figures.plain_tokens_per_s", speed),
    Column("Times as fast", "figures.of_plain", HUNDREDTHS),
]

TABLES = {
    "decode": [
        Column("Experts, and routing", "name"),
        *BESIDE_PEER,
        Column("Cache hits", "figures.hit_share", PERCENT),
    ],
    "all_on_gpu": [MODEL, LAYERS, SPEED, OF_FLOOR],
    "sampling": [Column("Sampling", "name"), SPEED, Column("Cost", "figures.cost", "{:.1%}".format)],
    "guessing": [Column("Guesses", "name"), SPEED, Column("Of the speed with none", "figures.of_none", HUNDREDTHS)],
    "guesses": [
        Column("Model, and text", "name"),
        Column("Guesses", "figures.guesses", WHOLE),
        Column("Right", "figures.right_share", PERCENT),
    ],
    "drafts": [PLACED_MODEL, LAYERS, *WITH_DRAFTS, Column("Drafts a round", "figures.drafts_per_round", TENTHS)],
    "lookups": [Column("Model, and text", "name"), *WITH_DRAFTS],
    "prefill": [
        Column("Prompt tokens", "name"),
        *BESIDE_PEER,
        Column("First token, ms", "figures.milliseconds", WHOLE),
    ],
    "by_length": [PROMPT, *BESIDE_PEER, Column("Decode after it, tokens/s", "figures.decode_tokens_per_s", speed)],
    "long_prefill": [PLACED_MODEL, LAYERS, PROMPT, *BESIDE_PEER],
    "long_decode": [PLACED_MODEL, LAYERS, PROMPT, SPEED, Column("Of its speed after 512", "figures.of_short", PERCENT)],
    "attention": [
        WORK,
        Column("TFLOP/s", "figures.tflops", WHOLE),
        Column("PyTorch's flash back end", "peer.flash_tflops", WHOLE),
        Column("Of that", "figures.of_flash", PERCENT),
        Column("cuDNN", "peer.cudnn_tflops", WHOLE),
    ],
    "sharing": [
        MODEL,
        Column("The stream keeps", "figures.stream_share", PERCENT),
        Column("Its longest gap, s", "figures.longest_gap_seconds", HUNDREDTHS),
        Column("The prompt takes, times as long", "figures.prompt_slowdown", HUNDREDTHS),
        Column("A newcomer's first token, s", "figures.newcomer_seconds", HUNDREDTHS),
    ],
    "small_gpu": [
        SPEED,
        Column("With a context of 4,096", "figures.short_context_tokens_per_s", speed),
        Column("Cache left at 262,144 tokens", "figures.cache_when_long", PERCENT),
        Column("GPU memory grew by, GB", "figures.grown_gb", HUNDREDTHS),
        Column("Cache afterwards", "figures.cache_later", PERCENT),
        Column("Tokens/s afterwards", "figures.later_tokens_per_s", speed),
    ],
    "restart": [
        Column("Prefill, s", "figures.prefill_seconds", HUNDREDTHS),
        Column("From disk, s", "figures.resume_seconds", HUNDREDTHS),
        Column("Times as soon", "figures.times_sooner", TENTHS),
        Column("Scores differ by", "figures.score_difference", "{:.3f}".format),
    ],
    "disk_tier": [
        *BESIDE_PEER,
        Column("Disk, GB/s", "figures.disk_gb_per_s", TENTHS),
        Column("Prefill 512, tokens/s", "figures.prefill_tokens_per_s", speed),
        Column("Peak RAM, GB", "figures.peak_ram_gb", TENTHS),
        Column("Planned", "figures.planned_ram_gb", TENTHS),
    ],
    "agent": [
        WORK,
        Column("Seconds in all", "figures.seconds", WHOLE),
        Column("The first prompt, s", "figures.first_prompt_seconds", TENTHS),
        Column("A turn's first token, s", "figures.first_token_seconds", HUNDREDTHS),
        Column("Decode, tokens/s", "figures.tokens_per_s", speed),
    ],
    "whole_model": [
        LAYERS,
        Column("Routing", "routing"),
        SPEED,
        OF_FLOOR,
        Column("Start-up, s", "figures.ready_seconds", WHOLE),
        Column("Peak RAM, GB", "figures.peak_ram_gb", WHOLE),
    ],
    "slices": [
        Column("Slices of each expert", "name"),
        Column("Decode on the trace, tokens/s", "figures.decode_tokens_per_s", speed),
        Column("Prefill 512, tokens/s", "figures.prefill_tokens_per_s", speed),
    ],
    "family_decode": [MODEL, LAYERS, *BESIDE_PEER],
    "family_prefill": [MODEL, LAYERS, *BESIDE_PEER],
    "family_long": [MODEL, LAYERS, SPEED, Column("Of its speed at 4,096", "figures.of_short", PERCENT)],
    "cold_table": [
        MODEL,
        LAYERS,
        SPEED,
        Column("Cost", "figures.cost", PERCENT),
        Column("Prefill 512, tokens/s", "figures.prefill_tokens_per_s", speed),
    ],
    "cpu_only": [WORK, *BESIDE_PEER],
    "cpu_long_prompt": [MODEL, *BESIDE_PEER],
    "kernels_in_decode": [WORK, *READ_RATE],
    "formats": [Column("Format", "name"), MICROSECONDS, *READ_RATE],
    "kt_kernel": [
        Column("Format, and tokens for each expert", "name"),
        MICROSECONDS,
        Column("kt-kernel, µs", "peer.microseconds", WHOLE),
    ],
    "schemas": [
        Column("Experts, and schema", "name"),
        Column("Tokens/s", "figures.tokens_per_s", TENTHS),
        Column("Cost", "figures.cost", "{:.1%}".format),
        Column("Compiling, s", "figures.compile_seconds", HUNDREDTHS),
    ],
    "plan_memory": [Column("Model, and memory in GB", "name"), LAYERS, *planned("gb", HUNDREDTHS, "{:+.1%}".format)],
    "plan_speed": [Column("Model, and tokens/s", "name"), LAYERS, *planned("tokens_per_s", speed, "{:+.0%}".format)],
}


def span(values: list[float]) -> str:
    """The lowest and the highest of some values, or one value if they look the same."""
    return " to ".join(dict.fromkeys([WHOLE(min(values)), WHOLE(max(values))]))


def caption(rows: list[Row]) -> str:
    """Describes the run that these rows share."""
    first = rows[0]
    sentences = [f"Commit `{first.commit}`.", f"{first.hardware}."]
    if repeats := first.settings.get("repeats"):
        sentences.append("One repeat." if repeats == 1 else f"Median of {repeats} repeats.")
    if flags := first.settings.get("flags"):
        sentences.append(f"With `{flags}`.")
    rates = {name: [row.ceilings[key] for row in rows if key in row.ceilings] for key, name in CEILING_NAMES.items()}
    if ceilings := [f"{name} {span(values)}" for name, values in rates.items() if values]:
        sentences.append(f"Ceilings in GB/s: {', '.join(ceilings)}.")
    return " ".join(sentences)


def render_table(columns: list[Column], rows: list[Row]) -> str:
    def run_of(row: Row) -> tuple[object, ...]:
        return row.commit, row.hardware, row.settings.get("repeats"), row.settings.get("flags")

    runs = dict(zip(dict.fromkeys(map(run_of, rows)), string.ascii_letters.swapcase(), strict=False))
    cells = [[column.heading, "---", *map(column.cell, rows)] for column in columns if any(map(column.cell, rows))]
    if len(runs) > 1:
        cells.append(["Run", "---", *(runs[run_of(row)] for row in rows)])
    lines = [f"| {' | '.join(line)} |" for line in zip(*cells, strict=True)]
    captions = [
        (f"- Run {letter}: " if len(runs) > 1 else "") + caption([row for row in rows if run_of(row) == run])
        for run, letter in runs.items()
    ]
    return "\n".join(["", *lines, "", *captions, "", ""])


def render(page: str, rows: list[Row]) -> str:
    marked = [match[2] for match in MARKED.finditer(page)]
    if sorted(marked) != sorted(TABLES) or set(TABLES) != {row.table for row in rows}:
        sys.exit(f"the page must mark once, and the results must have rows for, exactly these: {', '.join(TABLES)}")

    def fill(match: re.Match[str]) -> str:
        return match[1] + render_table(TABLES[match[2]], [row for row in rows if row.table == match[2]]) + match[3]

    return MARKED.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--page", type=Path, default=PAGE)
    options = parser.parse_args()
    page = render(options.page.read_text(encoding="utf-8"), read_rows(options.results))
    options.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
