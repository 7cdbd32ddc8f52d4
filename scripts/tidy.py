#!/usr/bin/env python3
"""Runs clang-tidy on C++ files, several at a time as one translation unit.

Nearly all of its time goes to library headers, which files that share their flags need only once. Files whose private
names clash are checked one by one instead.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

Flags = tuple[str, ...]

ROOT = Path(__file__).resolve().parent.parent
ONLY_FOR_GCC = "-fvect-cost-model"


def read_commands(build: Path) -> dict[Path, str]:
    """Each source file's compile command. A unity build's unit stands for the files that it includes."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        files = re.findall(r'#include "(.*)"', unit.read_text()) if unit.parent.name == "Unity" else [unit]
        commands.update({Path(file): entry["command"] for file in files if Path(file).suffix != ".cu"})
    return commands


def group_by_flags(build: Path, files: list[Path]) -> dict[tuple[Path, Flags], list[Path]]:
    commands = read_commands(build)
    groups = defaultdict(list)
    for file in files:
        # One that this build leaves out takes a neighbour's flags.
        command = commands.get(file) or next(c for other, c in commands.items() if file.parent in other.parents)
        words = shlex.split(command)
        flags = tuple(word for word in words[1 : words.index("-o")] if not word.startswith(ONLY_FOR_GCC))
        is_program = file.parent.name == "fuzz"  # each defines the same entry point
        groups[file if is_program else file.parent, flags].append(file)
    return groups


def tidy(files: list[Path], flags: Flags) -> str:
    """The findings."""
    # The analyser looks into included sources only from a file of such a name.
    with tempfile.NamedTemporaryFile("w", prefix="UnifiedSource", suffix=".cpp") as unit:
        unit.writelines(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n' for file in files)
        unit.flush()
        command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    if len(files) > 1 and "[clang-diagnostic-error]" in result.stdout:
        clashes = [line for line in result.stdout.splitlines() if "[clang-diagnostic-error]" in line]
        print("Checking one by one, because of", *clashes[:5], sep="\n  ", flush=True)
        return "".join(tidy([file], flags) for file in files)
    return result.stdout or result.stderr


def main(build: str, *names: str) -> int:
    groups = group_by_flags(Path(build), [Path(name).resolve() for name in names])
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        findings = "".join(pool.map(lambda group: tidy(group[1], group[0][1]), largest_first))
    print(findings, end="")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
