"""A long prompt that pauses between layers, and the requests that run meanwhile, agree with transformers."""

import pytest

from support.setups import CPU, GPU, gpu_with
from support.workloads import Job, check

STEP_TOKENS = 1200  # more than a step that runs during a pause may hold, so those overwrite only part of its state
# The stream outlasts the prompt, so that the prompt pauses after every layer.
JOBS = [Job(5, 60, seed=20), Job(STEP_TOKENS + 90, 4, seed=21), Job(150, 34, seed=22)]


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        CPU.param("v4-every-entry"),
        CPU.in_ranks(2).param("minimax"),
        CPU.in_ranks(2).param("glm5"),  # whose second layer needs the first one's top-k after the pause
        CPU.param("qwen35"),
        GPU.param("qwen35"),
        *(setup.param(name) for name in ("flash-next", "v41") for setup in (CPU, GPU)),
        GPU.param("v32"),
        GPU.param("glm5"),
        gpu_with(7).param("v4-every-entry"),
        gpu_with(2).in_ranks(2).param("minimax"),
    ],
)
def test_a_pause_after_every_layer(subjects, name, setup):
    subject = subjects(name)
    flags = ("--prefill-time-slice", 0, "--chunked-prefill-size", STEP_TOKENS, "--max-total-tokens", 4096)
    with setup.serve(subject.folder, *flags) as server:
        check(server, subject, setup.rounding, JOBS)
        assert server.metrics()["tandem:prefill_pauses_total"] > 0
