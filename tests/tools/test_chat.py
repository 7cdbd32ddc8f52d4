"""`tandem chat` against a server whose model says what it was scripted to."""

import os
import pty
import select
import signal
import subprocess

import pytest

from support import gqa_checkpoints
from support.checkpoint import write_config
from support.families import FAMILIES
from support.scripted_model import CUE, byte_tokenizer, write_scripted_model
from support.server import BINARY, PATIENCE_SECONDS, free_port, run, serve

FAMILY = FAMILIES["qwen3"]
KEY = "sesame"
FIRST = "Plainly \x1b[2J\x9b wiped, é語.\nA second line follows."
SHOWN = "Plainly \\x1b[2J\\x9b wiped, é語.\nA second line follows.\n"
AFTER_CUE = "I remember what you said before."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    scripts = FAMILY.says("Pondering one thing,\nthen another.", FIRST), FAMILY.says("Recalling the past.", AFTER_CUE)
    text_side = FAMILY.write_text_side(write_scripted_model(folder / "model", *scripts), folder / "text")
    with serve(
        "--model", folder / "model", "--tokenizer-path", text_side, "--device", "cpu", "--api-key", KEY
    ) as server:
        yield server


def chat(server, text, *flags):
    return run("chat", "--port", server.port, "--api-key", KEY, "--temperature", 0, *flags, input=text)


def test_reasoning_is_set_apart_and_control_characters_are_spelled_out(server):
    result = chat(server, "Hello\n")
    assert (result.returncode, result.stdout) == (0, SHOWN)
    assert result.stderr == "| Pondering one thing,\n| then another.\n\n"


def test_the_history_is_sent_until_it_is_cleared(server):
    result = chat(server, f"Two \\\nlines\n\n{CUE}\nAnd now?\n/new\nAnd now?\n/quit\nUnsent\n")
    assert result.stdout == f"{SHOWN}{AFTER_CUE}\n{AFTER_CUE}\n{SHOWN}"


def test_flags_reach_the_server(server):
    assert chat(server, "Hello", "--system", CUE).stdout == f"{AFTER_CUE}\n"
    assert "cut off" in chat(server, "Hello", "--max-tokens", 2).stderr


def test_each_failure_is_one_line_with_a_way_out(server):
    for flags, expected in [
        (("--api-key", "wrong"), "--api-key"),
        (("--port", free_port()), "tandem serve"),
        (("--max-tokens", "1G"), "answered 400"),
    ]:
        result = chat(server, "Hello\n", *flags)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert expected in result.stderr


def read_until(terminal, done):
    seen = b""
    while not done(seen):
        assert select.select([terminal], [], [], PATIENCE_SECONDS)[0], seen
        seen += os.read(terminal, 4096)


def test_a_reply_streams_and_ctrl_c_stops_it_alone(tmp_path):
    # With no end token, a reply goes on for minutes.
    config = gqa_checkpoints.llama().config | {"max_position_embeddings": 1 << 17, "eos_token_id": None}
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = None
    text_side = FAMILY.write_text_side(tokenizer, tmp_path / "text")
    flags = [
        "--model",
        write_config(tmp_path / "model", config),
        "--load-format",
        "dummy",
        "--tokenizer-path",
        text_side,
    ]
    terminal, other_end = pty.openpty()
    with (
        serve(*flags, "--device", "cpu", "--max-running-requests", 1) as server,
        subprocess.Popen(
            [BINARY, "chat", "--port", str(server.port)], stdin=other_end, stdout=other_end, stderr=other_end
        ) as client,
    ):
        try:
            for _ in range(2):
                os.write(terminal, b"Hello\n")
                read_until(terminal, lambda seen: len(seen) > 300)
                client.send_signal(signal.SIGINT)
                read_until(terminal, lambda seen: b"[stopped]" in seen and seen.endswith(b"> "))
            os.write(terminal, b"\x04")
            assert client.wait(PATIENCE_SECONDS) == 0
        finally:
            client.kill()
            os.close(terminal)
            os.close(other_end)
