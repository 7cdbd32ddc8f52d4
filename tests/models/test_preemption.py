"""Requests that lose their attention state to others, and are run again, still agree with transformers."""

import pytest

from support.setups import CPU, GPU, gpu_with
from support.workloads import Job, check

# The prompts fit in the pool together, and so does any one whole sequence, but no two whole sequences do.
POOL_TOKENS = 512
# Not seed 11: in its text, imitated rounding alone can flip a router of v4 at a position that counts as steady.
JOBS = [Job(120, 150, seed=10), Job(101, 170, seed=13), Job(90, 175, seed=12)]


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        CPU.param("v4"),
        CPU.chunked(37).param("llama"),
        CPU.param("qwen35"),
        gpu_with(5).param("qwen35"),
        *(setup.param(name) for name in ("flash-next", "glm-flash", "v41") for setup in (CPU, gpu_with(5))),
        gpu_with(120).param("v4"),
        GPU.param("llama"),
    ],
)
def test_sequences_that_outgrow_the_pool(subjects, name, setup):
    subject = subjects(name)
    with setup.serve(subject.folder, "--max-total-tokens", POOL_TOKENS) as server:
        check(server, subject, setup.rounding, JOBS)
