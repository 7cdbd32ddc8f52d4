#!/usr/bin/env python3
"""Runs clang-tidy on C++ files, many at a time as one translation unit.

Nearly all of its time goes to library headers, which a unit reads only once. So folders are joined wherever their
private names differ. A unit that fails to compile all the same is checked in halves.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_FILES = 70  # in a unit, so that there are enough units for several cores
# An unindented line that defines a type, a constant or a function. Members of classes are left out.
DEFINITION = re.compile(
    r"^(?:(?:struct|class|enum class|using) (\w+) |[\w\[][^=(\n]*[ *&](\w+)(?: =|[({\[]))", re.MULTILINE
)
ENTRY_POINTS = ("main", "fuzz")  # several programs share a unit, in which each gets its own name for these


@dataclass
class Unit:
    instructions: tuple[str, ...]  # the flags that enable instruction sets
    files: list[Path] = field(default_factory=list)
    flags: dict[str, None] = field(default_factory=dict)  # an ordered set
    names: dict[str, str] = field(default_factory=dict)  # each with the line of a type alias, or else with its folder

    def can_join(self, other: "Unit") -> bool:
        agrees = all(self.names.get(name, meaning) == meaning for name, meaning in other.names.items())
        return agrees and self.instructions == other.instructions and len(self.files + other.files) <= MOST_FILES

    def join(self, other: "Unit") -> None:
        self.files += other.files
        self.flags |= other.flags
        self.names |= other.names


def read_commands(build: Path) -> dict[Path, str]:
    """Each source file's compile command. A unity build's unit stands for the files that it includes."""
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        files = re.findall(r'#include "(.*)"', unit.read_text()) if unit.parent.name == "Unity" else [unit]
        commands.update({Path(file): entry["command"] for file in files if Path(file).suffix != ".cu"})
    return commands


def unit_of(file: Path, command: str) -> Unit:
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    flags = [word for word in words if word.startswith(("-I", "-isystem", "-D", "-std=", "-m"))]
    names = {}
    for source in (file, *file.parent.glob("*.h")):
        text = source.read_text()
        for match in DEFINITION.finditer(text):
            line = text[match.start() :].partition("\n")[0]
            if (name := match[1] or match[2]) not in ENTRY_POINTS:
                names[name] = line if line.startswith("using") else str(file.parent)
    return Unit(tuple(flag for flag in flags if flag.startswith("-m")), [file], dict.fromkeys(flags), names)


def make_units(build: Path, files: list[Path]) -> list[Unit]:
    commands = read_commands(build)
    folders: dict[tuple[Path, tuple[str, ...]], Unit] = {}
    for file in files:
        # One that this build leaves out takes a neighbour's flags.
        own = unit_of(
            file, commands.get(file) or next(c for other, c in commands.items() if file.parent in other.parents)
        )
        folders.setdefault((file.parent, own.instructions), Unit(own.instructions)).join(own)
    units: list[Unit] = []
    for folder in folders.values():
        if (unit := next((unit for unit in units if unit.can_join(folder)), None)) is None:
            units.append(folder)
        else:
            unit.join(folder)
    return units


def tidy(files: list[Path], flags: list[str]) -> str:
    """The findings."""
    # The analyser looks into included sources only from a file of such a name.
    with tempfile.NamedTemporaryFile("w", prefix="UnifiedSource", suffix=".cpp") as unit:
        for index, file in enumerate(files):
            unit.writelines(f"#undef {name}\n#define {name} {name}_{index}  // NOLINT\n" for name in ENTRY_POINTS)
            unit.write(f'#include "{file}"  // NOLINT(bugprone-suspicious-include)\n')
        unit.flush()
        command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    if len(files) > 1 and "[clang-diagnostic-error]" in result.stdout:
        clashes = [line for line in result.stdout.splitlines() if "[clang-diagnostic-error]" in line]
        print("Checking a unit in halves, which is slower, because of", *clashes[:5], sep="\n  ", flush=True)
        return tidy(files[: len(files) // 2], flags) + tidy(files[len(files) // 2 :], flags)
    return result.stdout or result.stderr


def main(build: str, *names: str) -> int:
    units = make_units(Path(build), [Path(name).resolve() for name in names])
    largest_first = sorted(units, key=lambda unit: -len(unit.files))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        findings = "".join(pool.map(lambda unit: tidy(unit.files, list(unit.flags)), largest_first))
    print(findings, end="")
    return int(bool(findings))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
