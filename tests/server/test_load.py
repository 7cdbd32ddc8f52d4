"""How the real engine treats long prompts, aborts, faults and signals, by the clock."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import gqa_checkpoints, v4_checkpoints
from support.checkpoint import write_config
from support.server import PATIENCE_SECONDS, serve
from support.setups import CPU, GPU
from support.subject import random_tokens
from support.toy_tokenizer import toy_tokenizer

LONG_PROMPT = {"input_ids": random_tokens(4000, seed=0), "rid": "long"}


def stream_of(tokens):
    return {"input_ids": [5], "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}


def seconds_until(condition):
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < PATIENCE_SECONDS
        time.sleep(0.01)
    return time.monotonic() - start


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):
    """One step of LONG_PROMPT takes it many seconds, though each layer is quick."""
    config = gqa_checkpoints.llama().config | {"num_hidden_layers": 200}
    flags = ["--load-format", "dummy", "--device", "cpu", "--kt-cpuinfer", 1, "--chunked-prefill-size", 4096]
    with serve("--model", write_config(tmp_path_factory.mktemp("slow"), config), *flags) as server:
        yield server


def is_running(server, count=1):
    return lambda: server.metrics_now()["sglang:num_running_reqs"] == count


def is_empty(server):
    return lambda: server.metrics_now()["sglang:num_used_tokens"] == 0


def test_an_abort_stops_a_prefill(slow_server):
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(slow_server.post, "/generate", LONG_PROMPT)
        seconds_until(is_running(slow_server))
        time.sleep(0.3)
        assert slow_server.request("POST", "/abort_request", {"rid": "long"}).status == 200
        assert seconds_until(is_empty(slow_server)) < 2
        assert reply.result()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_disconnect_stops_a_prefill(slow_server):
    slow_server.hang_up_after(0.5, "/generate", LONG_PROMPT)
    assert seconds_until(is_empty(slow_server)) < 2


def test_a_long_prompt_stalls_a_stream_only_briefly(slow_server):
    events = slow_server.stream("/generate", stream_of(1000))
    next(events)
    with ThreadPoolExecutor() as pool:
        pool.submit(slow_server.post, "/generate", LONG_PROMPT)
        seconds_until(is_running(slow_server, 2))
        times = [time.monotonic()]
        while times[-1] - times[0] < 5:
            next(events)
            times.append(time.monotonic())
        slow_server.request("POST", "/abort_request", {"abort_all": True})
    assert 0.3 < max(later - earlier for earlier, later in itertools.pairwise(times)) < 2.5


def test_an_idle_server_sleeps(slow_server):
    def processor_seconds():
        fields = Path(f"/proc/{server.process.pid}/stat").read_text().split()
        return (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")

    with serve("--model", slow_server.get("/model_info")["model_path"], "--load-format", "dummy") as server:
        assert server.request("GET", "/health_generate").status == 200
        time.sleep(0.2)
        before = processor_seconds()
        time.sleep(2)
        assert processor_seconds() - before < 0.02 * 2


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_lets_open_requests_finish_unless_it_comes_twice(slow_server, signals):
    with serve("--model", slow_server.get("/model_info")["model_path"], "--load-format", "dummy") as server:
        events = server.stream("/generate", stream_of(200))
        next(events)
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            seconds_until(lambda: "Finishing the open requests" in server.log)
        last = list(events)[-1]
        assert len(last["output_ids"]) == 200 if signals == 1 else "stopping" in last["error"]["message"]
        assert server.process.wait(PATIENCE_SECONDS) == 0


@pytest.mark.parametrize("setup", [CPU.param(), GPU.param()])
def test_logits_that_are_not_finite_fail_only_their_request(tmp_path, setup):
    checkpoint = v4_checkpoints.flash(num_hidden_layers=2, num_hash_layers=1, compress_ratios=[4, 0, 0])
    checkpoint.tensors["embed.weight"][9] = 3e38  # finite, but its sums are not
    healthy = stream_of(300)
    healthy["sampling_params"]["logit_bias"] = {"9": -1000}
    with setup.serve(checkpoint.write(tmp_path)) as server:
        events = server.stream("/generate", healthy)
        next(events)
        reply = server.request("POST", "/generate", {"input_ids": [5, 9, 6] * 100})
        assert (reply.status, b"not finite" in reply.body) == (500, True)
        assert len(list(events)[-1]["output_ids"]) == 300
        assert len(server.post("/generate", healthy)["output_ids"]) == 300


def test_a_repeated_long_chat_is_cached_and_stays_out_of_the_log(tmp_path):
    toy_tokenizer().save_pretrained(write_config(tmp_path, v4_checkpoints.FLASH_CONFIG))
    (tmp_path / "template").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = ["--load-format", "dummy", "--enable-cache-report", "--chat-template", tmp_path / "template"]
    chat = {"messages": [{"role": "user", "content": "secret" + "~" * 7995}], "max_tokens": 2}
    with serve("--model", tmp_path, "--context-length", 9000, *flags) as server:
        cold, warm = (server.post("/v1/chat/completions", chat)["usage"] for _ in range(2))
        assert "secret" not in server.log
    assert cold["prompt_tokens"] == pytest.approx(8000, abs=5)
    assert cold["prompt_tokens_details"]["cached_tokens"] == 0
    assert warm["prompt_tokens_details"]["cached_tokens"] >= 0.95 * warm["prompt_tokens"]
