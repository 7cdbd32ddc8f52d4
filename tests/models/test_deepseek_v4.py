"""Small DeepSeek-V4 checkpoints in the official format agree with transformers."""

import pytest

from support.checkpoint import Checkpoint
from support.noise import Rounding
from support.setups import AMX, AVX2, AVX512, AVX512_BF16, CPU, REFERENCE, gpu_with
from support.workloads import CROWD, DECODE, PREFILL, SHORT, Job, check

PLACES = [AVX2, AVX512, AVX512_BF16, AMX, *map(gpu_with, (0, 1, 120, 256))]


@pytest.mark.parametrize("setup", [setup.param() for setup in PLACES])
def test_whole_prefill_decode_and_a_crowd(subjects, setup):
    subject = subjects("v4")
    with setup.serve(subject.folder, "--chunked-prefill-size", 1024) as server:
        check(server, subject, setup.rounding, PREFILL, DECODE, CROWD)


@pytest.mark.parametrize(
    ("name", "chunk", "job"),
    [("v4", 1024, Job(250, 40, seed=0)), ("v4-0731", 37, Job(140, 4, seed=0)), ("v4-fp8", 37, Job(40, 4, seed=0))],
    ids=str,
)
def test_reference_kernels(subjects, name, chunk, job):
    """They are slow, so they get less work."""
    subject = subjects(name)
    with REFERENCE.chunked(chunk).serve(subject.folder) as server:
        check(server, subject, REFERENCE.rounding, [job])


def test_a_server_whose_window_is_one_short_is_caught(subjects, tmp_path):
    subject = subjects("v4")
    folder = Checkpoint(subject.checkpoint.config | {"sliding_window": 127}, subject.checkpoint.tensors).write(tmp_path)
    with CPU.serve(folder) as server, pytest.raises(AssertionError, match="stretch / single"):
        check(server, subject, Rounding.GPU, PREFILL)


# 3 is less than a block of 4; 133 and 259 are more than one and two windows.
CHUNKED = [
    AVX2.chunked(3),
    AVX2.chunked(133),
    AVX2.chunked(259),
    AVX512.chunked(37),
    gpu_with(0).chunked(133),
    gpu_with(1).chunked(259),
    gpu_with(120).chunked(37),
    gpu_with(256).chunked(3),
]
OTHER_PATHS = [
    AVX2.in_two_slices(),
    AVX512.in_two_slices(),
    gpu_with(120).in_two_slices(),
    gpu_with(120).without_graphs(),
    gpu_with(0).fetching(0),
    gpu_with(1).fetching(0.5).chunked(133),
    gpu_with(0).fetching(1),
]


@pytest.mark.parametrize("setup", [setup.param() for setup in CHUNKED + OTHER_PATHS])
def test_odd_chunks_slices_and_no_graphs(subjects, setup):
    subject = subjects("v4")
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, PREFILL, CROWD)


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        AVX2.chunked(37).param("v4-0731"),
        gpu_with(120).chunked(133).param("v4-0731"),
        AVX2.in_two_slices().param("v4-fp8"),
        AVX512.param("v4-fp8"),
        AMX.in_two_slices().param("v4-fp8"),
        gpu_with(11).param("v4-fp8"),
        AVX2.param("v4-outliers"),
        AVX512.param("v4-outliers"),
        gpu_with(4).param("v4-outliers"),
        AVX2.param("v4-all-heads"),
        AVX512.param("v4-all-heads"),
        gpu_with(8).param("v4-all-heads"),
        AVX2.param("v4-pro"),
        gpu_with(4).param("v4-pro"),
    ],
)
def test_variant(subjects, name, setup):
    subject = subjects(name)
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, PREFILL, SHORT)
        head = "DSpark" if name == "v4-0731" else "MTP"
        assert f"from the model's {head} layer" in server.log or setup.marker == "gpu"
