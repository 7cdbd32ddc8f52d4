"""The working folder of the task, and the effects that it must have."""

import json
import random
import struct
import zlib
from pathlib import Path

from support.server import REPOSITORY

REQUEST = "Count the crates, mend the note, record it, look at the flag, and read the logbook to its end."
COUNT = "wc -l < crates.txt > count.txt && cat counted.txt"
COUNTED = "The crates are counted."
NOTE, OLD_LINE, NEW_LINE = "note.txt", "The tide is low.", 'The tide is "high" & a < b, é語.'
ENTRY = {"berth": "42", "crates": 3}  # the schema alone says that the first is a string
PICTURE = "flag.png"
TURN_PAGE = "sh turn-the-page.sh"
LAST_PAGE = "Here the logbook ends."
SUMMARY = "Only the logbook is left to read."
ANSWER = "All five things are done."


def _png() -> bytes:
    header = struct.pack(">IIBBBBB", 8, 8, 8, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress((b"\0" + b"\xff\0\0" * 8) * 8), b"IEND"]
    framed = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def prose(characters: int) -> str:
    return " ".join((REPOSITORY / "LICENSE").read_text().split())[:characters]


def braille(tokens: int) -> str:
    """Each of its bytes is a token, so an agent that guesses the tokens from the length guesses far too few."""
    return "".join(map(chr, random.Random(0).choices(range(0x2801, 0x2900), k=tokens // 3)))


def write_folder(folder: Path, pages: list[str]) -> None:
    files = {
        "crates.txt": "tea\nrope\nsalt\n",
        "counted.txt": COUNTED,
        NOTE: f"{OLD_LINE}\n",
        "turn-the-page.sh": f'set -- pages/*\nif [ -f "$1" ]; then cat "$1"; rm "$1"; else echo "{LAST_PAGE}"; fi\n',
    }
    files |= {f"pages/{number:03}": page for number, page in enumerate(pages)}
    (folder / "pages").mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / PICTURE).write_bytes(_png())


def check_effects(folder: Path, ledger: Path) -> None:
    assert (folder / "count.txt").read_text() == "3\n", "the command did not count the crates"
    assert (folder / NOTE).read_text() == f"{NEW_LINE}\n", "the note was not edited"
    assert [json.loads(line) for line in ledger.read_text().splitlines()] == [ENTRY], "the MCP call went wrong"
    assert not any((folder / "pages").iterdir()), "the logbook was not read to its end"
