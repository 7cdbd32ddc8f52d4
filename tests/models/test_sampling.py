"""Tokens drawn through the server follow the oracle's distribution, after each sampling option."""

import pytest
import torch

from support.noise import Rounding
from support.setups import CPU, GPU
from support.subject import random_tokens

DRAWS = 1000
PROMPT = random_tokens(2, seed=3)


@pytest.fixture(scope="module")
def subject(subjects):
    return subjects("llama")


@pytest.fixture(
    scope="module", params=[pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
)
def server(request, subject):
    with request.param.serve(subject.folder, "--max-running-requests", 16) as running:
        yield running


def generate(server, prompts, sampling):
    replies = server.post("/generate", {"input_ids": prompts, "sampling_params": sampling})
    return [reply["output_ids"] for reply in replies]


def count_first_tokens(server, vocabulary, **options):
    sampling = [{"max_new_tokens": 1, "ignore_eos": True, "sampling_seed": seed, **options} for seed in range(DRAWS)]
    return torch.tensor(generate(server, [PROMPT] * DRAWS, sampling)).flatten().bincount(minlength=vocabulary)


def fits(counts, weights):
    """Pearson's test at a level of one in a million. Rare tokens are pooled."""
    expected = DRAWS * weights / weights.sum()
    if counts[expected == 0].any():
        return False
    rare = expected < 10
    observed = torch.cat([counts[~rare], counts[rare].sum(0, keepdim=True)])
    expected = torch.cat([expected[~rare], expected[rare].sum(0, keepdim=True)])
    observed, expected = observed[expected > 0], expected[expected > 0]
    statistic = ((observed - expected).square() / expected).sum()
    return bool(torch.special.gammaincc(torch.tensor((len(expected) - 1) / 2), statistic / 2) > 1e-6)


def likeliest(weights, count):
    return weights * (weights >= weights.topk(count).values[-1])


@pytest.mark.parametrize(("temperature", "wrong_temperature"), [(0.6, 0.8), (1.0, 1.3), (1.6, 1.2)])
def test_temperature(server, subject, temperature, wrong_temperature):
    logits = subject.oracle.predict(PROMPT).logits[-1]
    counts = count_first_tokens(server, len(logits), temperature=temperature)
    assert fits(counts, (logits / temperature).softmax(0))
    assert not fits(counts, (logits / wrong_temperature).softmax(0))


@pytest.mark.parametrize("option", ["top_k", "top_p", "min_p"])
def test_cut_applies_after_temperature(server, subject, option):
    temperature = 1.5
    weights = (subject.oracle.predict(PROMPT).logits[-1] / temperature).softmax(0)
    ranked = weights.sort(descending=True).values
    # Cut at a wide gap, and halfway across it, so that rounding cannot move the cut.
    kept = max(range(4, 12), key=lambda count: ranked[count - 1] / ranked[count])
    value = {
        "top_k": kept,
        "top_p": float(ranked[:kept].sum() - ranked[kept - 1] / 2),
        "min_p": float((ranked[kept - 1] * ranked[kept]).sqrt() / ranked[0]),
    }[option]
    counts = count_first_tokens(server, len(weights), temperature=temperature, **{option: value})
    assert fits(counts, likeliest(weights, kept))
    assert not fits(counts, likeliest(weights, kept - 1))
    assert not fits(counts, likeliest(weights, kept + 1))


def test_logit_bias_applies_before_temperature(server, subject):
    logits = subject.oracle.predict(PROMPT).logits[-1]
    last = len(logits) - 1
    bias = torch.zeros_like(logits)
    bias[logits.argmax()] = -100
    bias[last] = logits.max() - logits[last]
    given = {str(token): bias[token].item() for token in bias.nonzero().flatten().tolist()}
    counts = count_first_tokens(server, len(logits), temperature=0.7, logit_bias=given)
    assert fits(counts, ((logits + bias) / 0.7).softmax(0))
    assert not fits(counts, (logits / 0.7 + bias).softmax(0))


def test_a_seed_gives_the_same_tokens_alone_and_among_others(server):
    def sampling(seed):
        return {"max_new_tokens": 24, "ignore_eos": True, "temperature": 50, "sampling_seed": seed}

    [alone] = generate(server, [PROMPT], [sampling(7)])
    before, same, after = generate(server, [PROMPT] * 3, [sampling(6), sampling(7), sampling(8)])
    assert same == alone
    assert alone not in (before, after)


PENALTIES = {
    "frequency_penalty": (0.6, lambda logits, counts, size: logits - size * counts),
    "presence_penalty": (0.6, lambda logits, counts, size: logits - size * (counts > 0)),
    "repetition_penalty": (
        1.2,
        lambda logits, counts, size: torch.where(counts > 0, torch.minimum(logits / size, logits * size), logits),
    ),
}


@pytest.mark.parametrize("option", PENALTIES)
def test_penalty_counts_generated_tokens_only(server, subject, option):
    size, _ = PENALTIES[option]
    prompt = random_tokens(200, seed=4)
    sampling = {"max_new_tokens": 300, "ignore_eos": True, "temperature": 0, option: size}
    [output] = generate(server, [prompt], [sampling])

    logits = subject.oracle.predict(prompt + output).logits[len(prompt) - 1 : -1]
    seen = torch.nn.functional.one_hot(torch.tensor(prompt + output), logits.shape[1]).cumsum(0)[len(prompt) - 1 : -1]
    generated = seen - seen[0]

    def explains_output(rule, counts):
        edited = PENALTIES[rule][1](logits, counts, PENALTIES[rule][0])
        shortfall = edited.amax(1) - edited[torch.arange(len(output)), output]
        return shortfall.max() <= subject.case.tolerances[Rounding.GPU].single

    assert [rule for rule in PENALTIES if explains_output(rule, generated)] == [option]
    assert not explains_output(option, seen)
    assert not explains_output(option, generated * 0)
