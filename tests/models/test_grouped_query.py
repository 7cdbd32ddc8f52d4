"""Small checkpoints of the grouped-query family agree with transformers."""

import pytest

from support.gguf_checkpoints import converted_in_f32
from support.setups import AVX2, AVX512, CPU, GPU, REFERENCE, gpu_with
from support.workloads import CROWD, PREFILL, SHORT, check


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        *(setup.param("qwen3") for setup in (AVX2.chunked(37), AVX512.chunked(37), gpu_with(11))),
        *(setup.param("qwen3-fp8") for setup in (AVX2.in_two_slices(), AVX512, gpu_with(11).chunked(37))),
        *(setup.param("granite") for setup in (CPU.in_two_slices().chunked(133), gpu_with(1).in_two_slices())),
        *(setup.param("llama") for setup in (AVX2.chunked(3), AVX512, GPU.chunked(133))),
    ],
)
def test_prefill_and_a_crowd(subjects, name, setup):
    subject = subjects(name)
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, PREFILL, CROWD)


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        *(CPU.param(name) for name in ("qwen3-dense-layer", "olmoe", "llama-tied", "llama3-rope", "llama-yarn")),
        REFERENCE.chunked(37).param("llama"),
        gpu_with(0).param("qwen3-dense-layer"),
        GPU.param("olmoe"),
        GPU.param("llama-yarn"),
    ],
)
def test_variant(subjects, name, setup):
    subject = subjects(name)
    with setup.serve(subject.folder) as server:
        check(server, subject, setup.rounding, PREFILL, SHORT)


@pytest.mark.parametrize("setup", [CPU.param(), GPU.param()])
@pytest.mark.parametrize("container", ["safetensors", "gguf"])
def test_dense_qwen3(subjects, tmp_path, container, setup):
    subject = subjects("qwen3-dense")
    model = converted_in_f32(subject.checkpoint, tmp_path) if container == "gguf" else subject.folder
    with setup.serve(model) as server:
        check(server, subject, setup.rounding, PREFILL, SHORT)
