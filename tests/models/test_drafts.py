"""Drafts change nothing that is said, whichever of them are taken back."""

import random
from collections import Counter

import pytest
import torch

from support.agreement import assert_agrees
from support.prefix_scores import ask
from support.setups import CPU, GPU, gpu_with
from support.subject import random_tokens
from support.workloads import transcribe

ALWAYS = "--speculative-always"  # or what is drafted would depend on timings
OFF = ("--speculative-algorithm", "NONE")
SEED_ALONE_DECIDES = {"temperature": 1e6, "ignore_eos": True}


def generate(server, prompt, **sampling):
    return server.post("/generate", {"input_ids": prompt, "sampling_params": sampling})


def foretelling(future, seed):
    """A prompt in which a lookup finds the future, but with a wrong token every so often."""
    generator, prompt, position = random.Random(seed), list(future), 0
    while (position := position + generator.randint(6, 18)) < len(prompt):
        prompt[position] = (prompt[position] + 1) % 512
    return prompt


# Between them: pages, windows, both of V4's compressors, indexers' tails, recurrent state, filters and n-grams.
@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(5).param()])
@pytest.mark.parametrize("name", ["v4-every-entry", "v41", "flash-next", "glm-flash"])
def test_drafts_are_taken_back_around_the_edges_of_pages_and_snapshots(subjects, name, setup):
    subject, length = subjects(name), 150
    with setup.serve(subject.folder, "--speculative-algorithm", "NGRAM", ALWAYS) as server:
        for seed, padding in enumerate([0, 41, 87]):
            sampling = {"max_new_tokens": length, "sampling_seed": seed, **SEED_ALONE_DECIDES}
            future = generate(server, [0], **sampling)["output_ids"]
            prompt = random_tokens(padding, seed) + foretelling(future, seed)
            [transcript] = transcribe(server, [prompt], [sampling])
            expected = subject.oracle.predict(transcript.tokens)
            assert_agrees(transcript, expected, subject.case.tolerances[setup.rounding], f"seed {seed}")
        assert ask(server, subject, setup, [transcript.tokens[:290] + random_tokens(20, seed=9)], 256)[1] == [256]
        metrics = server.metrics()
    assert metrics['tandem:drafts_total,outcome="accepted"'] > 150
    assert metrics['tandem:drafts_total,outcome="rejected"'] > 50


@pytest.mark.parametrize("setup", [CPU.param(), GPU.param()])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 2, "frequency_penalty": 0.05, "min_new_tokens": 30, "stop_token_ids": [12]},
        {"temperature": 0.5, "top_p": 0.6, "regex": "(ab|ac){30}"},
        {"temperature": 0.5, "stop": ["+,+,+,+"]},
    ],
    ids=["greedy", "penalties", "grammar", "stop"],
)
def test_a_seed_gives_the_same_text(subjects, setup, sampling):
    sampling = {
        "max_new_tokens": 60,
        "logit_bias": {"10": 30, "11": 30, "12": 27},
        "ignore_eos": "regex" not in sampling,
    } | sampling
    replies = []
    for flags in ((ALWAYS,), OFF):
        with setup.serve(subjects("llama").folder, *flags) as server:
            replies.append([generate(server, [10, 11] * 20, sampling_seed=seed, **sampling) for seed in range(6)])
    drafted, plain = ([reply["output_ids"] for reply in each] for each in replies)
    assert sum(ours == theirs for ours, theirs in zip(drafted, plain, strict=True)) >= 5  # one may meet a near tie
    steps_with, steps_without = (sum(reply["meta_info"]["spec_verify_ct"] for reply in each) for each in replies)
    assert steps_without == sum(len(tokens) - 1 for tokens in plain)
    assert steps_with < steps_without


def chi_squared(counts, chances):
    total = sum(counts.values())
    return sum((counts[key] - total * chance) ** 2 / (total * chance) for key, chance in chances.items())


def test_sampled_tokens_keep_their_distribution(subjects):
    subject, requests, prompt, other = subjects("llama"), 600, [10] * 40, 11

    def chances_after(tokens):
        return subject.oracle.predict(tokens).logits[-1, [10, other]]

    # The other token is made about a quarter as likely as the one that is always drafted.
    gap = (chances_after(prompt) @ torch.tensor([1.0, -1.0])).item()
    bias = torch.tensor([40, 40 + gap - 1.4])
    chances = {}
    for output in map(tuple, torch.cartesian_prod(*[torch.tensor([10, other])] * 3).tolist()):
        steps = [
            (chances_after(prompt + list(output[:i])) + bias).softmax(0)[token - 10] for i, token in enumerate(output)
        ]
        chances[output] = torch.stack(steps).prod().item()

    sampling = {"max_new_tokens": 3, "temperature": 1, "logit_bias": {"10": bias[0].item(), "11": bias[1].item()}}
    with CPU.serve(subject.folder, ALWAYS) as server:
        outputs = [tuple(generate(server, prompt, sampling_seed=s, **sampling)["output_ids"]) for s in range(requests)]
        assert server.metrics()['tandem:drafts_total,outcome="accepted"'] > requests / 4
    limit = 24.3  # of seven degrees of freedom, passed once in a thousand
    assert chi_squared(Counter(outputs), chances) < limit

    # The planted bias: a wrong draft is let through every other time.
    lenient = [
        (10, 10, last) if (first, i % 2) == (10, 0) else (first, second, last)
        for i, (first, second, last) in enumerate(outputs)
    ]
    assert chi_squared(Counter(lenient), chances) > limit


def test_launch_lines_with_a_drafter_that_tandem_lacks_still_start(subjects):
    flags = ("--speculative-algorithm", "EAGLE3", "--speculative-num-draft-tokens", 3, "--speculative-eagle-topk", 4)
    with CPU.serve(subjects("llama").folder, *flags) as server:
        assert "EAGLE3 has no effect" in server.log
        assert "Drafts of up to 2 tokens" in server.log
