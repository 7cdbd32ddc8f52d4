"""Whatever the cache holds, and whichever kernels a prompt's length calls for, the numbers agree with transformers."""

import pytest

from support.setups import AMX, AVX2, gpu_with
from support.workloads import DECODE, PREFILL, Job, check


# With room for one expert in each layer, the cache can only thrash.
@pytest.mark.parametrize("setup", [gpu_with(experts).param() for experts in (1, 40)])
def test_a_cold_and_then_a_warm_cache(subjects, setup):
    subject = subjects("v4")
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, DECODE, DECODE, PREFILL, DECODE)


# The last lengths before another kernel, tile or way of sharing experts takes over. With 256 experts and 6 picks,
# the GPU's wide expert products and uploads ahead of the router both start at 171.
BOUNDARIES = (1, 2, 3, 16, 24, 32, 64, 170)


@pytest.mark.parametrize("setup", [AVX2.param(), AMX.param(), gpu_with(40).param()])
def test_both_sides_of_each_prefill_boundary(subjects, setup):
    subject = subjects("v4")
    lengths = sorted({length + step for length in BOUNDARIES for step in (0, 1)})
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, *([Job(length, 32, seed=length)] for length in lengths))
