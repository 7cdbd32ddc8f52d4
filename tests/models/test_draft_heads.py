"""Each draft head agrees with its oracle. A wrong one would show only as slowness."""

import json
import subprocess
from dataclasses import replace
from functools import cache
from itertools import accumulate

import pytest
import torch

from support.agreement import STRETCH, TOP_LOGPROBS
from support.draft_heads import HEADS, Headed
from support.dspark_heads import BLOCK, WithDspark
from support.gguf_checkpoints import converted_in_f32
from support.server import BINARY
from support.setups import CPU, GPU, REFERENCE, gpu_with
from support.subject import random_tokens
from support.workloads import CROWD, DECODE, assert_serves_as

# The first step only stores attention state. The others pass the window, a page's end and the indexers' budgets.
STEPS = [117, *[1, 8, 3, 2, 5] * 4]
DEPTH = 2
TOKENS = random_tokens(sum(STEPS) + DEPTH + 1, seed=30)


@pytest.fixture(scope="module")
def headed(subjects):
    return cache(
        lambda name: Headed(HEADS[name], subjects(HEADS[name].case).checkpoint, subjects(HEADS[name].case).oracle)
    )


def errors_of(ids, logprobs, expected):
    return (logprobs - expected.logprobs[-len(ids) :].gather(1, ids.long())).square().mean(1).sqrt()


def scores_of(model, setup, tokens, steps, depth=0):
    order = {"tokens": tokens, "steps": steps, "depth": depth, "top_count": TOP_LOGPROBS}
    command = [
        BINARY.with_name("draft_scores"),
        "--model",
        model,
        "--max-total-tokens",
        512,
        "--speculative-always",
        *setup.flags,
    ]
    result = subprocess.run([*map(str, command)], input=json.dumps(order), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return torch.tensor(json.loads(result.stdout)).unbind(-1)


def assert_head_agrees(head, model, setup):
    """Two planted faults set the scale: its inputs swapped, and its tokens one late."""
    tokens = TOKENS[: sum(STEPS) + 1]
    scores = scores_of(model, setup, tokens, STEPS)
    swapped = head.predict(tokens, sum(STEPS), swapped=True)
    late = head.predict([tokens[0], *tokens[:-1]], sum(STEPS))
    limit = 0.02 * min(errors_of(*scores, fault).median() for fault in (swapped, late))
    errors = errors_of(*scores, head.predict(tokens, sum(STEPS)))
    assert errors.unfold(0, STRETCH, 1).median(1).values.max() < limit

    # Going on from its own states, one near tie would spoil all rows after it.
    texts = (random_tokens(6 + DEPTH + 1, seed) for seed in range(99))
    tokens = next(text for text in texts if head.predict(text, 6).steady[5:].all())
    assert errors_of(*scores_of(model, setup, tokens, [4, 2], DEPTH), head.predict(tokens, 6))[-DEPTH:].max() < limit


@pytest.mark.parametrize("setup", [s.param() for s in (CPU.in_ranks(2), GPU, gpu_with(3).in_ranks(2))])
@pytest.mark.parametrize("name", HEADS)
def test_scores(headed, tmp_path, name, setup):
    assert_head_agrees(headed(name), headed(name).checkpoint.write(tmp_path), setup)


@pytest.mark.parametrize("name", ["glm-air", "glm-flash", "qwen35", "flash-next"])
def test_from_llama_cpps_converter(headed, tmp_path, name):
    assert_head_agrees(headed(name), converted_in_f32(headed(name).checkpoint, tmp_path), CPU)


def with_head_from(path):
    return replace(CPU, flags=(*CPU.flags, "--speculative-draft-model-path", path))


@pytest.mark.parametrize("name", ["glm-air", "v4"])
def test_a_head_from_another_folder(subjects, headed, tmp_path, name):
    head = headed(name).checkpoint.write(tmp_path)
    assert_head_agrees(headed(name), subjects(HEADS[name].case).folder, with_head_from(head))


@pytest.mark.parametrize("name", ["glm-air", "qwen35", "flash-next", "v4"])
def test_a_head_from_a_gguf_of_its_own(subjects, headed, tmp_path, name):
    model = converted_in_f32(subjects(HEADS[name].case).checkpoint, tmp_path / "model")
    head = converted_in_f32(headed(name).checkpoint, tmp_path / "head", switches=["mtp_only"])
    assert_head_agrees(headed(name), model, with_head_from(head))


@pytest.mark.parametrize("setup", [CPU.chunked(100).param(), gpu_with(5).param()])
@pytest.mark.parametrize("name", HEADS)
def test_the_model_says_the_same_with_its_head(subjects, headed, tmp_path, name, setup):
    """These requests' seeds all but decide their tokens. The head draws with them too, and so is mostly right."""
    folder = headed(name).checkpoint.write(tmp_path)
    log = assert_serves_as(
        subjects(HEADS[name].case), folder, "--speculative-always", setup=setup, batches=(DECODE, CROWD)
    )
    assert "from the model's MTP layer" in log
    assert "tokens a step with drafts" in log


@pytest.fixture(scope="module")
def with_dspark(subjects):
    return cache(lambda name: WithDspark(subjects(name).checkpoint, subjects(name).oracle))


@pytest.mark.parametrize("setup", [s.param() for s in (REFERENCE, CPU.in_ranks(2), gpu_with(5))])
@pytest.mark.parametrize("name", ["v4", "v41"])
def test_dsparks_scores(with_dspark, tmp_path, name, setup):
    assert_dspark_agrees(with_dspark(name), with_dspark(name).checkpoint.write(tmp_path), setup)


def test_dspark_from_another_folder(subjects, with_dspark, tmp_path):
    head = with_dspark("v4")
    assert_dspark_agrees(head, subjects("v4").folder, with_head_from(head.checkpoint.write(tmp_path)))


@pytest.mark.parametrize(("name", "family"), [("v4", "DeepseekV4DSparkModel"), ("v41", "DeepseekV41DSparkModel")])
def test_dspark_from_a_gguf_of_its_own(with_dspark, tmp_path, name, family):
    head = with_dspark(name)
    model = converted_in_f32(head.checkpoint, tmp_path / "model")
    assert_dspark_agrees(head, model, with_head_from(converted_in_f32(head.checkpoint, tmp_path, family=family)))


def assert_dspark_agrees(head, model, setup):
    steps = [4, 3, 118, 2, 1, 8]
    ids, logprobs = scores_of(model, setup, TOKENS, steps)

    def error(targets, **fault):
        summaries = head.summaries(TOKENS, targets)
        expected = torch.cat([head.logprobs(TOKENS, summaries[:end], **fault) for end in accumulate(steps)][1:])
        return (logprobs - expected.gather(1, ids.long())).square().mean(1).sqrt().view(-1, BLOCK)

    # A block's median, which a near tie in one row does not move. The planted faults set the scale.
    found = error(head.targets).median(1).values
    assert found.max() < 0.2 * error(head.targets[::-1]).median()
    if setup is REFERENCE:
        assert found[0] < 0.1 * error(head.targets, causal=True)[0].median()


@pytest.mark.parametrize("setup", [CPU.chunked(100).param(), gpu_with(5).param()])
@pytest.mark.parametrize("name", ["v4", "v41"])
def test_the_model_says_the_same_with_dspark(subjects, with_dspark, tmp_path, name, setup):
    folder = with_dspark(name).checkpoint.write(tmp_path)
    log = assert_serves_as(subjects(name), folder, "--speculative-always", setup=setup, batches=(DECODE, CROWD))
    assert "from the model's DSpark layers" in log
    assert "tokens a step with drafts" in log


def test_a_head_that_cannot_be_loaded_is_left_out(subjects, headed, tmp_path):
    checkpoint = headed("glm-air").checkpoint
    tensors = {name: t for name, t in checkpoint.tensors.items() if ".2.mlp.experts.3." not in name}
    log = assert_serves_as(subjects("glm-air"), replace(checkpoint, tensors=tensors).write(tmp_path))
    assert "The draft head is not loaded" in log
    assert "model.layers.2.mlp.experts.3." in log


@pytest.mark.parametrize(
    ("other", "said"), [("missing", "has no effect"), ("llama", "holds no MTP"), ("glm-gguf", "must both be GGUF")]
)
def test_a_path_without_a_head_still_starts(subjects, tmp_path, other, said):
    path = tmp_path / other if other == "missing" else subjects(other).folder
    assert said in assert_serves_as(subjects("glm-air"), subjects("glm-air").folder, setup=with_head_from(path))
