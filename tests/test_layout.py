"""The folders of src/ depend only downwards, in the order that CMakeLists.txt gives."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_a_folder_includes_only_those_before_it():
    order = re.search(r"foreach\(folder ([^)]*)\)", (ROOT / "CMakeLists.txt").read_text())[1].split()
    assert sorted(order) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    upward = [
        f"{file.relative_to(ROOT)} includes {included}/"
        for place, folder in enumerate(order)
        for file in (ROOT / "src" / folder).rglob("*")
        if file.suffix in (".h", ".cpp", ".cuh", ".cu")
        for included in re.findall(r'#include "(\w+)/', file.read_text())
        if included in order[place + 1 :]
    ]
    assert upward == []
