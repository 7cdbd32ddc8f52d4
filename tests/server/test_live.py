"""The engine's books in /live, against what a request and the model's shape imply."""

import time

import pytest

from browser import eventually
from support import gqa_checkpoints
from support.server import serve

LAYERS, EXPERTS, PICKS = 2, 24, 8
EXPERT_BYTES = 3 * 256 * 256 * 2
PROMPT, NEW = 50, 21


def test_the_books_add_up(tmp_path):
    with serve("--model", gqa_checkpoints.qwen3_moe().write(tmp_path), "--device", "cpu") as server:
        first = server.get("/live")
        assert (first["gpu"], first["decode"]["steps"], first["prefill"]["steps"]) == (None, 0, 0)
        assert "floor_seconds" not in first["decode"]
        eventually(lambda: "floor_seconds" in server.get("/live")["decode"])

        start = time.monotonic()
        sampling = {"max_new_tokens": NEW, "ignore_eos": True}
        server.post("/generate", {"input_ids": list(range(2, 2 + PROMPT)), "sampling_params": sampling})
        # The prompt's step draws the first token.
        eventually(lambda: server.get("/live")["decode"]["tokens"], NEW - 1)
        elapsed = time.monotonic() - start
        live = server.get("/live")

    decode, prefill = live["decode"], live["prefill"]
    assert (decode["steps"], prefill["steps"], prefill["tokens"]) == (NEW - 1, 1, PROMPT)
    assert [sum(layer["picks"]) for layer in live["layers"]] == [(PROMPT + NEW - 1) * PICKS] * LAYERS
    assert [layer["on_gpu"] for layer in live["layers"]] == ["0" * EXPERTS] * LAYERS
    needed = (NEW - 1) * LAYERS * PICKS * EXPERT_BYTES
    assert [decode[name] for name in ("expert_bytes", "missed_bytes", "cpu_bytes")] == pytest.approx([needed] * 3)
    assert sum(phase["seconds"] + phase["between_seconds"] for phase in (decode, prefill)) < elapsed
    for phase in (decode, prefill):
        assert 0 < phase["cpu_expert_seconds"] < phase["seconds"]
    # So small a model stays in the processor's cache and may beat the floor, so this bounds only the rate behind it.
    assert 1e8 < needed / decode["floor_seconds"] < 1e13
    memory = {item["name"]: item for item in live["memory"]}
    assert memory["experts"]["ram"] == pytest.approx(LAYERS * EXPERTS * EXPERT_BYTES, rel=0.02)
    assert not any(item["gpu"] for item in live["memory"])
