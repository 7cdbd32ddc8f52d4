"""Guessed picks change no result, whether they are right or wrong, and their accuracy is reported."""

import json
import random

import pytest

from support.agreement import assert_agrees
from support.replayed_routing import ReplayedRouting
from support.setups import CPU, gpu_with
from support.subject import SMALLEST_VOCABULARY
from support.workloads import DECODE, SHORT, Job, check

PROMPT_TOKENS = 20


def guess_tables(oracle: ReplayedRouting, experts: int, vocabulary: int, right: bool) -> list[list[int]]:
    tables = []
    for picked, _, _ in oracle.by_layer:
        table = [list(range(picked.shape[1]))] * vocabulary
        for token, own in zip(oracle.tokens, picked.tolist(), strict=True):
            table[token] = own if right else [expert for expert in range(experts) if expert not in own][: len(own)]
        tables.append([expert for row in table for expert in row])
    return tables


# The cache starts cold. With room for one expert in each layer, it can only thrash.
@pytest.mark.parametrize("setup", [CPU.param(), *(gpu_with(experts).fetching(0.5).param() for experts in (1, 4))])
@pytest.mark.parametrize("guesses", ["right", "wrong", "none"])
def test_right_wrong_and_no_guesses(subjects, setup, guesses):
    subject = subjects("granite")
    config = json.loads((subject.folder / "config.json").read_text())
    tokens = random.Random(1).sample(range(SMALLEST_VOCABULARY), 160)
    oracle = ReplayedRouting(subject.oracle, tokens)
    tables = guess_tables(oracle, config["num_local_experts"], config["vocab_size"], guesses == "right")
    flags = (*setup.flags, "--kt-cpuinfer", 3, "--guess-depth", 0 if guesses == "none" else 3)
    transcript = oracle.transcribe(subject.folder, flags, PROMPT_TOKENS, tables)

    assert_agrees(transcript, oracle.predict(tokens), subject.case.tolerances[setup.rounding], guesses)
    # The first layer has no layer before it to guess in.
    made = (len(tokens) - 1 - PROMPT_TOKENS) * (config["num_hidden_layers"] - 1) * config["num_experts_per_tok"]
    expected = {"right": (made, made), "wrong": (made, 0), "none": (0, 0)}[guesses]
    assert (oracle.counts["guesses"], oracle.counts["right_guesses"]) == expected


@pytest.mark.parametrize(
    "setup",
    [
        CPU.param(),
        gpu_with(1).fetching(0.5).param(),
        gpu_with(20).fetching(0.5).in_ranks(2).param(),
        gpu_with(20).fetching(0.5).in_two_slices().param(),
        gpu_with(20).fetching(0.5).without_graphs().param(),
    ],
)
def test_the_models_own_guesses(subjects, setup):
    subject = subjects("v4")
    with setup.serve(subject.folder, "--guess-depth", 4) as server:
        check(server, subject, setup.rounding, DECODE, SHORT)
        accuracy = server.metrics()["tandem:expert_guess_accuracy"]
        decode = server.get("/live")["decode"]
    # A blind guess at 6 of 256 experts would be right 2% of the time.
    assert 0.2 < accuracy < 1
    assert decode["right_guesses"] / decode["guesses"] == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(4).param()])
def test_more_streams_than_32_and_prompts_beside_them(subjects, setup):
    subject = subjects("granite")
    jobs = [Job(2 + seed % 11 * 3, 32 + seed % 9, seed) for seed in range(100, 170)]
    with setup.serve(subject.folder, "--max-running-requests", 48, "--max-total-tokens", 8192) as server:
        check(server, subject, setup.rounding, jobs)
