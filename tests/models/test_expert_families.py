"""DeepSeek-V3.2 and its subsets, MiniMax-M2, GLM-4.5 and GLM-5 agree with transformers, in every format."""

import pytest

from support.setups import AMX, AVX2, AVX512, AVX512_BF16, REFERENCE, gpu_with
from support.workloads import CROWD, DECODE, PREFILL, SHORT, Job, check

PUBLISHED = ["v32", "minimax", "glm", "glm-nvfp4", "glm5"]
OTHERS = [
    *("v32-fp8-cache", "minimax-fp8-cache", "glm-air"),
    *("kimi-int4", "glm-air-int4", "glm-nvfp4-packed", "v32-amxint4", "v3-amxint8"),
    *(f"{family}-gguf" for family in ("v32", "kimi", "minimax", "glm", "v4")),
    *(f"{family}-gguf-experts" for family in ("v32", "minimax", "glm", "v4")),
]
ALL_EXPERTS = 32


def serve_and_check(subject, setup, *batches):
    with setup.serve(subject.folder, *subject.flags) as server:
        check(server, subject, setup.rounding, *batches)


@pytest.mark.parametrize(
    "setup", [s.param() for s in (AVX2.chunked(133), AVX512, AVX512_BF16, AMX, *map(gpu_with, (0, 11, ALL_EXPERTS)))]
)
@pytest.mark.parametrize("name", PUBLISHED)
def test_prefill_decode_and_a_crowd(subjects, name, setup):
    serve_and_check(subjects(name), setup, PREFILL, DECODE, CROWD)


@pytest.mark.parametrize("name", ["v32", "v32-fp8-cache", "minimax-fp8-cache", "glm-nvfp4", "v32-gguf", "glm5"])
def test_reference_kernels(subjects, name):
    serve_and_check(subjects(name), REFERENCE.chunked(37), [Job(130, 4, seed=0)])


def test_a_v4_gguf_is_exact_enough_to_show_subtle_faults(subjects):
    serve_and_check(subjects("v4-gguf"), REFERENCE, PREFILL)


# On the GPU, cached, uploaded and partly fetched experts all take part.
@pytest.mark.parametrize(
    "setup", [s.param() for s in (AVX2, AMX, gpu_with(5).fetching(0.5), gpu_with(ALL_EXPERTS).chunked(37))]
)
@pytest.mark.parametrize("name", OTHERS)
def test_variant(subjects, name, setup):
    serve_and_check(subjects(name), setup, PREFILL, SHORT)


@pytest.mark.parametrize("setup", [AVX2.in_two_slices().param(), gpu_with(5).in_two_slices().param()])
@pytest.mark.parametrize("name", ["glm-nvfp4", "v32-amxint4", "v3-amxint8", "minimax-gguf", "glm-gguf"])
def test_two_slices(subjects, name, setup):
    serve_and_check(subjects(name), setup, SHORT)
