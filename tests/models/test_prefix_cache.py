"""Scores that build on a cached prefix agree with transformers, which computes everything afresh."""

import pytest

from support.prefix_scores import ask
from support.setups import CPU, GPU, gpu_with
from support.subject import random_tokens

# Those with steps of 128 take snapshots at the ends of steps, and the others inside them too.
PLACES = [
    CPU.chunked(1024).param("v4"),
    CPU.chunked(128).param("v4-0731"),
    CPU.chunked(37).param("v4"),
    CPU.param("llama"),
    CPU.in_ranks(2).param("qwen35"),
    CPU.chunked(128).param("qwen35"),
    gpu_with(5).param("qwen35"),
    *(setup.param(name) for name in ("flash-next", "glm-flash", "v41") for setup in (CPU, gpu_with(5))),
    gpu_with(40).param("v4"),
    gpu_with(256).chunked(37).param("v4"),
    GPU.param("llama"),
]


@pytest.mark.parametrize(("name", "setup"), PLACES)
def test_a_retry_an_edit_a_next_turn_and_a_return_from_ram(subjects, name, setup):
    subject = subjects(name)
    document = random_tokens(300, seed=20)
    with setup.serve(subject.folder, "--max-total-tokens", 512) as server:

        def cached(prompt, start=256):
            return ask(server, subject, setup, [prompt], start)[1][0]

        assert cached(document) == 0
        assert cached(document) == 256
        assert cached(document[:270] + random_tokens(20, seed=21)) == 256
        assert cached(document, start=100) == 0, "scores need those tokens computed"

        # This chat passes 256 while it decodes, and pushes the document's pages out.
        [chat], _ = ask(server, subject, setup, [random_tokens(230, seed=22)], 229, new_tokens=170)
        assert cached(chat[:300] + random_tokens(100, seed=23)) == 256
        assert server.metrics()['tandem:prefix_cache_tokens,tier="ram"'] >= 256
        assert cached(document) == 256

        assert server.request("POST", "/flush_cache").status == 200
        assert cached(document) == 0


@pytest.mark.parametrize(("name", "setup"), [CPU.param("v4"), gpu_with(40).param("v4")])
def test_requests_that_arrive_together(subjects, name, setup):
    subject = subjects(name)
    prompts = [random_tokens(260, seed=24) + random_tokens(10 + seed, seed) for seed in range(5)]
    with setup.serve(subject.folder) as server:
        assert ask(server, subject, setup, prompts, 256)[1] == [0, 256, 256, 256, 256]


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(1).param()])
def test_prompts_that_are_abandoned_leave_nothing_wrong_behind(subjects, setup):
    subject = subjects("v4")
    document = random_tokens(300, seed=20)
    with setup.serve(subject.folder, "--chunked-prefill-size", 2048) as server:
        for seed, seconds in enumerate([0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064]):
            server.request("POST", "/flush_cache")
            server.hang_up_after(seconds, "/generate", {"input_ids": document + random_tokens(1500, seed)})
            ask(server, subject, setup, [document], 256)


def test_the_cache_can_be_turned_off(subjects):
    subject = subjects("llama")
    with CPU.serve(subject.folder, "--disable-radix-cache") as server:
        assert [ask(server, subject, CPU, [random_tokens(300, seed=20)], 256)[1] for _ in range(2)] == [[0], [0]]
