"""Prompts long enough that kernels split the context, and that the published top-k leaves entries out."""

import pytest

from support.setups import CPU, GPU
from support.workloads import Job, check


@pytest.mark.parametrize(
    ("name", "setup"), [setup.param(name) for name in ("v4-long", "v32-long", "llama-long") for setup in (CPU, GPU)]
)
def test_prefill_and_then_decode(subjects, name, setup):
    subject = subjects(name)
    decoded = 48
    with setup.serve(subject.folder, "--max-total-tokens", 4096, "--chunked-prefill-size", 2301) as server:
        check(server, subject, setup.rounding, [Job(subject.case.prompt_length - decoded, decoded, seed=0)])
