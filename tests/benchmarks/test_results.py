"""The results file, and the page that is rendered from it. These need no build."""

import argparse
import json
import re

import pytest

import render_plot
from render_tables import PAGE, TABLES, render, render_table
from results import RESULTS, Recorder, read_rows

REPORT = {"cpu": "CPU", "gpu": None, "ceilings": {"ram_bytes_per_s": 100e9}}


def recorder(path, commit):
    return Recorder(argparse.Namespace(results=path, commit=commit, repeats=3))


def test_the_page_shows_the_results_file():
    page = PAGE.read_text(encoding="utf-8")
    assert page == render(page, read_rows(RESULTS)), "run benchmarks/render_tables.py"


def test_the_plot_shows_the_results_file():
    rows = read_rows(RESULTS)
    ids = re.compile(r"\b[mp][0-9a-f]{10}\b")  # hashes of floats, whose last bits depend on the processor
    kept, drawn = (ids.sub("", svg) for svg in (render_plot.PLOT.read_text(encoding="utf-8"), render_plot.render(rows)))
    assert kept == drawn, "run benchmarks/render_plot.py"

    ours, theirs = render_plot.draw(rows).axes[0].lines
    (row,) = (row for row in rows if (row.table, row.name) == ("by_length", "65,536"))
    assert ours.get_label() == "Tandem" and [65536, row.figures["tokens_per_s"]] in ours.get_xydata().tolist()
    assert [65536, row.peer["tokens_per_s"]] in theirs.get_xydata().tolist()


def test_a_table_cannot_drop_off_the_page():
    page = PAGE.read_text(encoding="utf-8").replace("<!-- table formats -->", "")
    with pytest.raises(SystemExit, match="must mark"):
        render(page, read_rows(RESULTS))


def test_a_row_measured_again_keeps_its_place_and_nothing_of_the_old_run(tmp_path):
    path = tmp_path / "results.json"
    old = recorder(path, "aaaaaaa")
    old.record("prefill", "512", REPORT, {"tokens_per_s": 10}, {"tokens_per_s": 5})
    old.record("prefill", "4,096", REPORT, {"tokens_per_s": 1234.4}, {"tokens_per_s": 61.72})
    faster_ram = REPORT | {"ceilings": {"ram_bytes_per_s": 120e9}}
    recorder(path, "bbbbbbb").record("prefill", "512", faster_ram, {"tokens_per_s": 20})

    heading, _, *rows, _, first_run, second_run = render_table(TABLES["prefill"], read_rows(path)).strip().splitlines()
    assert heading == "| Prompt tokens | Tokens/s | ik_llama.cpp | Run |"
    assert rows == ["| 512 | 20.0 |  | A |", "| 4,096 | 1,234 | 61.7 | B |"]
    assert first_run.startswith("- Run A: Commit `bbbbbbb`.") and first_run.endswith("RAM 120.")
    assert second_run.startswith("- Run B: Commit `aaaaaaa`.") and second_run.endswith("RAM 100.")


@pytest.mark.parametrize("content", [json.dumps({"version": 2, "rows": []}), '{"version": 1, "rows": [{}]}', "[]", "{"])
def test_another_kind_of_file_is_refused_before_measuring_and_left_alone(tmp_path, content):
    path = tmp_path / "results.json"
    path.write_text(content)
    with pytest.raises(SystemExit, match="give a results file of version 1"):
        recorder(path, "aaaaaaa")
    assert path.read_text() == content
