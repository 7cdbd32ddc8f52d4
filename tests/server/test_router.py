"""Two replicas behind SGLang's router, started as docs/scaling.md says."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from support import gqa_checkpoints
from support.server import HOST, PATIENCE_SECONDS, Server, free_port, serve
from support.toy_tokenizer import toy_tokenizer

pytest.importorskip("sglang_router")


@contextmanager
def route(replicas: list[Server], log_path: Path) -> Iterator[Server]:
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "sglang_router.launch_router",
        "--policy",
        "cache_aware",
        "--cb-failure-threshold",
        "2",
        "--worker-urls",
    ]
    command += [f"http://{HOST}:{replica.port}" for replica in replicas]
    command += ["--host", HOST, "--port", str(port), "--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            router = Server(process, port, log_path)
            deadline = time.monotonic() + PATIENCE_SECONDS
            healthy = 0
            while healthy < len(replicas):
                assert process.poll() is None and time.monotonic() < deadline, router.log
                time.sleep(0.1)
                with suppress(ConnectionError):
                    healthy = sum(worker["is_healthy"] for worker in router.get("/workers")["workers"])
            yield router
        finally:
            process.kill()


def chat(topic: str) -> dict[str, object]:
    messages = [{"role": "user", "content": topic * 150}]
    return {"model": "toy", "messages": messages, "max_tokens": 8, "temperature": 0, "ignore_eos": True}


def streamed_text(server: Server, topic: str) -> str:
    events = server.stream("/v1/chat/completions", chat(topic))
    return "".join(event["choices"][0]["delta"].get("content") or "" for event in events)


def test_streams_follow_their_prefix_and_outlive_a_replica(tmp_path: Path) -> None:
    folder = gqa_checkpoints.llama().write(tmp_path / "model")
    toy_tokenizer().save_pretrained(folder)
    flags = ["--model", folder, "--served-model-name", "toy", "--device", "cpu", "--kt-cpuinfer", 1]
    topics = [f"{letter}{letter} " for letter in "qwxzjkvy"]
    with serve(*flags) as first, serve(*flags) as second, route([first, second], tmp_path / "log") as router:

        def served() -> list[float]:
            return [replica.metrics()["sglang:num_requests_total"] for replica in (first, second)]

        expected = {
            topic: first.post("/v1/chat/completions", chat(topic))["choices"][0]["message"]["content"]
            for topic in topics
        }
        assert all(expected.values())
        before = served()
        for _ in range(5):
            assert streamed_text(router, topics[0]) == expected[topics[0]]
        taken = [after - earlier for earlier, after in zip(before, served(), strict=True)]
        assert sorted(taken) == [0, 5]

        # The one that has the prefix stops.
        stopped = (first, second)[taken.index(5)]
        stopped.process.terminate()
        stopped.process.wait(PATIENCE_SECONDS)
        assert {topic: streamed_text(router, topic) for topic in topics} == expected
        reply = router.post(
            "/generate", {"text": "Hello", "sampling_params": {"max_new_tokens": 3, "ignore_eos": True}}
        )
        assert reply["meta_info"]["completion_tokens"] == 3
