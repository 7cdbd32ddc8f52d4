"""Drives tests/chat/probe/main.cpp, and finds the outside files that the tests of tokenizers and prompts read."""

import json
import subprocess
from pathlib import Path
from typing import Any, Self

import pytest
from huggingface_hub import try_to_load_from_cache

from support import server
from support.data import DATA

BINARY = server.BINARY.with_name("text_probe")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


class BadRequestError(Exception):
    pass


class LoadError(Exception):
    pass


class Probe:
    def __enter__(self) -> Self:
        self._process = subprocess.Popen([BINARY], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()
        assert self._process.returncode == 0

    def __call__(self, command: str, **arguments: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(json.dumps({"command": command, **arguments}, default=str).encode() + b"\n")
        self._process.stdin.flush()
        answer = json.loads(self._process.stdout.readline())
        if "bad_request" in answer:
            raise BadRequestError(answer["bad_request"])
        if "error" in answer:
            raise LoadError(answer["error"])
        return answer["result"]

    def peak_bytes(self) -> int:
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024


def outside_data(relative: str) -> Path:
    if not (DATA / relative).exists():
        pytest.skip(f"{DATA / relative} is missing")
    return DATA / relative


def cached_model(repo_id: str) -> Path:
    file = try_to_load_from_cache(repo_id, "tokenizer.json")
    if not isinstance(file, str):
        pytest.skip(f"{repo_id} is not in the Hugging Face cache")
    return Path(file).parent
