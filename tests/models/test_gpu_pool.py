"""Pages and long steps take their room from the expert cache and give it back, and scores agree with transformers."""

import json
import re

import pytest

from support.server import run
from support.setups import GPU
from support.subject import random_tokens
from support.workloads import DECODE, PREFILL, SHORT, check

CACHED = "tandem:expert_cache_bytes"
LIMITS = ("--max-total-tokens", 16384, "--max-running-requests", 32, "--chunked-prefill-size", 4096)


@pytest.mark.parametrize("setup", [GPU.param()])
@pytest.mark.parametrize("name", ["v4", "minimax"])
def test_the_cache_lends_its_room_and_refills(subjects, name, setup):
    subject = subjects(name)
    plan = json.loads(run("plan", "--model", subject.folder, *setup.flags, *LIMITS, "--cores", 2, "--json").stdout)
    sizes = {item: entry["gpu_bytes"] for item, entry in plan["memory"].items()}
    room = sizes["dense_weights"] + sizes["attention_state"] + sizes["experts"] / 10
    fraction = max(room / plan["machine"]["gpu"]["bytes"]["value"], 1e-5)
    with setup.serve(subject.folder, *LIMITS, "--mem-fraction-static", f"{fraction:.9f}") as server:
        assert "attention state takes its room from the expert cache" in server.log
        assert name == "minimax" or re.search(r"the cache has \d+ more slots", server.log)
        check(server, subject, setup.rounding, SHORT)
        full = server.metrics()[CACHED]
        sampling = {"max_new_tokens": 1}
        server.post("/generate", {"input_ids": [random_tokens(450, s) for s in range(30)], "sampling_params": sampling})
        assert server.metrics()[CACHED] < 0.9 * full
        check(server, subject, setup.rounding, PREFILL * 8, SHORT, *[DECODE] * 3)
        assert server.metrics()[CACHED] > 0.9 * full
