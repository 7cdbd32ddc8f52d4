"""Routed experts come from --kt-weight-path, and everything else from --model."""

import pytest

from support import v4_checkpoints
from support.checkpoint import Checkpoint, add_to_hub_cache
from support.setups import CPU, gpu_with
from support.workloads import PREFILL, check


def is_routed(name):
    return ".experts." in name


@pytest.fixture(scope="module")
def halves(subjects, tmp_path_factory):
    """Two checkpoints, each right only in the tensors that it should supply, and one that is wrong throughout."""
    right, wrong = subjects("v4-fp8").checkpoint, v4_checkpoints.fp8_experts(seed=1)
    parent = tmp_path_factory.mktemp("halves")

    def mix(folder, experts, rest):
        tensors = {name: (experts if is_routed(name) else rest).tensors[name] for name in right.tensors}
        return Checkpoint(right.config, tensors).write(parent / folder, shards=2)

    return mix("model", wrong, right), mix("experts", right, wrong), wrong.write(parent / "stale", shards=2)


@pytest.mark.parametrize("setup", [CPU.param(), gpu_with(11).param()])
def test_experts_from_another_folder(subjects, halves, setup):
    model, experts, _ = halves
    with setup.serve(model, "--kt-weight-path", experts, "--kt-method", "FP8") as server:
        check(server, subjects("v4-fp8"), setup.rounding, PREFILL)


def test_format_of_the_experts_is_read_from_their_tensors(subjects, tmp_path):
    subject = subjects("v4-fp8")
    config = {key: value for key, value in subject.checkpoint.config.items() if key != "expert_dtype"}
    with CPU.serve(Checkpoint(config, subject.checkpoint.tensors).write(tmp_path)) as server:
        check(server, subject, CPU.rounding, PREFILL)


def test_cache_folders_give_their_main_revision(subjects, halves, tmp_path):
    model, experts, stale = halves
    for repo_id in ("test/model", "test/experts"):
        add_to_hub_cache(stale, tmp_path, repo_id)
    model_cache = add_to_hub_cache(model, tmp_path, "test/model")
    expert_cache = add_to_hub_cache(experts, tmp_path, "test/experts")
    with CPU.serve(model_cache, "--kt-weight-path", expert_cache) as server:
        check(server, subjects("v4-fp8"), CPU.rounding, PREFILL)
