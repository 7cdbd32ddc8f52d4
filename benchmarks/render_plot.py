#!/usr/bin/env python3
"""Draws the README's plot of prefill speed against the prompt's length, from the results file."""

import argparse
import io
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from results import RESULTS, Row, read_rows
from tandem_runs import ROOT

PLOT = ROOT / "docs" / "prefill.svg"


def draw(rows: list[Row]) -> Figure:
    points = [row for row in rows if row.table == "by_length"]
    lengths = [row.figures["prompt_tokens"] for row in points]
    figure = Figure(figsize=(7.5, 3.4))
    axes = figure.add_axes((0.12, 0.15, 0.85, 0.75))
    for name, part, colour in (("Tandem", "figures", "#0b62a4"), ("ik_llama.cpp", "peer", "#b3560b")):
        speeds = [getattr(row, part)["tokens_per_s"] for row in points]
        axes.plot(lengths, speeds, "o-", color=colour, label=name)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="Prompt tokens", ylabel="Prefill, tokens/s", ylim=0)
    axes.set_title("MiniMax-M2.1's first 12 layers in Q4_K, with a quarter of the experts on the GPU", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#dddddd")
    axes.legend(frameon=False, loc="upper right")
    return figure


def render(rows: list[Row]) -> str:
    """The same rows give the same text."""
    svg = io.BytesIO()
    with mpl.rc_context({"svg.hashsalt": "tandem", "svg.fonttype": "none"}):
        draw(rows).savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue().decode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path, default=PLOT)
    options = parser.parse_args()
    options.plot.write_text(render(read_rows(options.results)), encoding="utf-8")


if __name__ == "__main__":
    main()
