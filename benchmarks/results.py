"""The file of measured results, from which render_tables.py makes the tables of docs/performance.md.

A row holds all that was measured in one run, and replaces the row with the same table and name as a whole. So a figure
never stands beside another run's peer or ceilings.
"""

import argparse
import dataclasses
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tandem_runs import ROOT, Json

VERSION = 1
RESULTS = ROOT / "benchmarks" / "results.json"
CEILINGS = ("ram", "pcie", "both_pipes", "gpu")


@dataclass(frozen=True, kw_only=True)
class Row:
    table: str
    name: str
    figures: Json
    peer: Json = field(default_factory=dict)
    ceilings: Json = field(default_factory=dict)  # GB/s, by the names in CEILINGS
    hardware: str
    routing: str
    settings: Json = field(default_factory=dict)
    commit: str


def read_rows(path: Path) -> list[Row]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        if content["version"] != VERSION:
            raise ValueError(f"its version is {content['version']}")
        return [Row(**row) for row in content["rows"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read {path} ({error}); give a results file of version {VERSION}")


def write_rows(path: Path, rows: list[Row]) -> None:
    """Writes a line for each row, so that a diff shows which were measured again."""
    lines = ",\n".join(json.dumps(dataclasses.asdict(row), ensure_ascii=False) for row in rows)
    draft = path.with_name(path.name + ".new")
    try:
        draft.write_text(f'{{"version": {VERSION}, "rows": [\n{lines}\n]}}\n', encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        sys.exit(f"cannot write {path} ({error.strerror}); give --results a file in a folder that can be written")


def add_results_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--results", type=Path, default=RESULTS, help="the results file to update or create")
    parser.add_argument("--commit", help="the commit that the binary was built from; by default the checkout's")


def checkout_commit() -> str:
    def git(*words: str) -> str:
        return subprocess.run(["git", "-C", ROOT, *words], capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = git("diff", "--name-only", "HEAD", "--", ".", ":!*.md", f":!{RESULTS.relative_to(ROOT)}")
        return git("rev-parse", "--short", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        sys.exit("git cannot tell which commit is being measured; give --commit")


def hardware_of(report: Json) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    host = f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else 'an unnamed processor'}"
    return "; ".join(filter(None, (report["gpu"], host, report["cpu"])))


def rounded(figures: Json) -> Json:
    return {name: float(f"{value:.6g}") for name, value in figures.items()}


class Recorder:
    """Saves each row as it is measured, so that a run which is cut short keeps the rows that it finished."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.path: Path = options.results
        self.commit: str = options.commit or checkout_commit()
        self.repeats: int = options.repeats
        write_rows(self.path, self.rows())  # a bad path fails now, and not after the measuring

    def rows(self) -> list[Row]:
        return read_rows(self.path) if self.path.exists() else []

    def record(
        self,
        table: str,
        name: str,
        report: Json,
        figures: Json,
        peer: Json | None = None,
        routing: str = "uniform",
        **settings: object,
    ) -> None:
        """Takes the hardware and the ceilings from `report`, which is the output of `tandem bench` in the same run."""
        rates = {ceiling: report["ceilings"].get(f"{ceiling}_bytes_per_s") for ceiling in CEILINGS}
        row = Row(
            table=table,
            name=name,
            figures=rounded(figures),
            peer=rounded(peer or {}),
            ceilings=rounded({ceiling: rate / 1e9 for ceiling, rate in rates.items() if rate}),
            hardware=hardware_of(report),
            routing=routing,
            settings={"repeats": self.repeats, **settings},
            commit=self.commit,
        )
        rows = {(old.table, old.name): old for old in self.rows()} | {(table, name): row}
        write_rows(self.path, list(rows.values()))
        shown = row.figures | {f"peer's {key}": value for key, value in row.peer.items()}
        print(f"{table} | {name} |", ", ".join(f"{key} {value:.4g}" for key, value in shown.items()), flush=True)
