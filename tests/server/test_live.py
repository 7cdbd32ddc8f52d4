"""The engine's books in /live, against what a request and the model's shape imply."""

import time

import pytest

from browser import eventually
from support import gqa_checkpoints
from support.setups import CPU, gpu_with

LAYERS, EXPERTS, PICKS = 2, 24, 8
EXPERT_BYTES = 3 * 256 * 256 * 2
PROMPT, NEW = 50, 21


@pytest.mark.parametrize(("on_gpu", "setup"), [CPU.param(0), *(gpu_with(n).param(n) for n in (0, 6, EXPERTS))])
def test_the_books_add_up(tmp_path, on_gpu, setup):
    with setup.serve(gqa_checkpoints.qwen3_moe().write(tmp_path)) as server:
        first = server.get("/live")
        assert (first["gpu"] is None, first["decode"]["steps"], first["prefill"]["steps"]) == (setup is CPU, 0, 0)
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
    needed = (NEW - 1) * LAYERS * PICKS * EXPERT_BYTES
    assert decode["expert_bytes"] == pytest.approx(needed)
    assert sum(phase["seconds"] + phase["between_seconds"] for phase in (decode, prefill)) < elapsed
    # So small a model stays in the processor's cache and may beat the floor, so this bounds only the rate behind it.
    assert 1e8 < needed / decode["floor_seconds"] < 1e13
    experts = next(item for item in live["memory"] if item["name"] == "experts")
    assert experts["gpu"] == pytest.approx(LAYERS * on_gpu * EXPERT_BYTES, rel=0.02)
    held = sum(layer["on_gpu"].count("1") for layer in live["layers"])
    if on_gpu == EXPERTS:
        assert (held, decode["missed_bytes"], experts["ram"]) == (LAYERS * EXPERTS, 0, 0)
        return

    assert experts["ram"] == pytest.approx(LAYERS * EXPERTS * EXPERT_BYTES, rel=0.02)
    assert [sum(layer["picks"]) for layer in live["layers"]] == [(PROMPT + NEW - 1) * PICKS] * LAYERS
    assert min(on_gpu, 1) <= held <= LAYERS * on_gpu
    assert decode["cpu_bytes"] <= decode["missed_bytes"] * 1.0001
    assert 0 < decode["missed_bytes"] < needed if on_gpu else decode["missed_bytes"] == pytest.approx(needed)
    if setup is CPU:
        assert [layer["on_gpu"] for layer in live["layers"]] == ["0" * EXPERTS] * LAYERS
        assert decode["cpu_bytes"] == pytest.approx(needed)
        assert all(0 < phase["cpu_expert_seconds"] < phase["seconds"] for phase in (decode, prefill))
        assert not any(item["gpu"] for item in live["memory"])
