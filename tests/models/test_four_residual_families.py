"""Qwen3.8-Flash-Next, GLM-5.3-Flash and DeepSeek-V4.1 agree with their oracles, in each format and from each writer."""

import copy
from dataclasses import replace

import pytest
import torch

from support.agreement import assert_agrees
from support.checkpoint import byte_tokenizer
from support.gguf_checkpoints import converted_in_f32
from support.hybrid_checkpoints import as_published
from support.quantisers import with_nvfp4_experts
from support.server import complaint, serve
from support.setups import AMX, AVX2, AVX512, AVX512_BF16, CPU, GPU, REFERENCE, gpu_with
from support.subject import random_tokens
from support.workloads import CROWD, DECODE, PREFILL, Job, assert_serves_as, transcribe

FAMILIES = ["flash-next", "glm-flash", "v41"]
PAST_THE_BUDGET = ([Job(230, 34, seed=8), Job(3, 34, seed=9)],)


@pytest.mark.parametrize(
    "setup", [s.param() for s in (AVX2.chunked(133), AVX512, AVX512_BF16, AMX, gpu_with(5), GPU.chunked(37))]
)
@pytest.mark.parametrize("name", FAMILIES)
def test_prefill_decode_and_a_crowd(subjects, name, setup):
    assert_serves_as(subjects(name), subjects(name).folder, setup=setup, batches=(PREFILL, DECODE, CROWD))


@pytest.mark.parametrize("name", FAMILIES)
def test_reference_kernels_in_steps_that_cut_through_blocks_and_ngrams(subjects, name):
    batches = ([Job(270, 34, seed=0)],)
    assert_serves_as(subjects(name), subjects(name).folder, setup=REFERENCE.chunked(3), batches=batches)


@pytest.mark.parametrize("setup", [s.param() for s in (AVX2.in_ranks(2), AMX, gpu_with(5).in_ranks(2))])
@pytest.mark.parametrize(
    "name", ["v41", *(f"{family}-{kind}" for family in FAMILIES[:2] for kind in ("fp8", "nvfp4", "gguf"))]
)
def test_format(subjects, name, setup):
    assert_serves_as(subjects(name), subjects(name).folder, setup=setup, batches=PAST_THE_BUDGET)


def test_v41_with_nvfp4_experts(subjects, tmp_path):
    assert_serves_as(subjects("v41"), with_nvfp4_experts(subjects("v41").checkpoint).write(tmp_path))


def published(subject):
    return as_published(subject.checkpoint) if subject.name == "flash-next" else subject.checkpoint


def test_flash_next_as_published(subjects, tmp_path):
    subject = subjects("flash-next")
    log = assert_serves_as(subject, published(subject).write(tmp_path, shards=5))
    assert "Skipping 1 vision tensors" in log
    assert "stay in their files" in log


@pytest.mark.parametrize("name", FAMILIES)
def test_from_llama_cpps_converter(subjects, tmp_path, name):
    file = converted_in_f32(published(subjects(name)), tmp_path)
    assert_serves_as(subjects(name), file, setup=CPU.in_ranks(2), batches=PAST_THE_BUDGET)


@pytest.mark.parametrize("name", FAMILIES[:2])
def test_from_save_pretrained(subjects, tmp_path, name):
    subjects(name).oracle.model.save_pretrained(tmp_path)
    assert_serves_as(subjects(name), tmp_path, "--tokenizer-path", subjects(name).folder, batches=PAST_THE_BUDGET)


@pytest.mark.parametrize("name", ["flash-next", "v41"])
def test_only_flash_next_ends_its_ngrams_with_a_text(subjects, name):
    subject = subjects(name)
    prompt = random_tokens(60, seed=3)
    for position in (0, 9, 20, 21, 32, 34, 45):
        prompt[position] = subject.checkpoint.config["eos_token_id"]
    with CPU.chunked(11).serve(subject.folder) as server:
        [transcript] = transcribe(server, [prompt], [{"max_new_tokens": 0}])
    assert_agrees(transcript, subject.oracle.predict(prompt), subject.case.tolerances[CPU.rounding], name)


def test_engram_refuses_another_models_tokenizer(subjects, tmp_path):
    files = {"tokenizer.json": byte_tokenizer().to_str().encode()}
    assert "classes of tokens" in complaint(replace(subjects("v41").checkpoint, files=files).write(tmp_path))


def test_a_hash_that_points_outside_its_table_is_refused(subjects, tmp_path):
    checkpoint = subjects("flash-next").checkpoint
    offsets = {"model.layers.2.ple.ple_embedding.ngram_heads_offsets": torch.tensor([0, 101, 204, 400])}
    assert "does not fit" in complaint(replace(checkpoint, tensors=checkpoint.tensors | offsets).write(tmp_path))


def test_a_table_that_is_cut_short_while_serving_gives_no_answer(subjects, tmp_path):
    folder = subjects("v41").checkpoint.write(tmp_path)
    request = {"input_ids": random_tokens(40, seed=0), "sampling_params": {"max_new_tokens": 1}}
    with serve("--model", folder, *CPU.flags, status=1) as server:
        assert server.request("POST", "/generate", request).status == 200
        (folder / "model.safetensors").write_bytes(b"")
        assert server.request("POST", "/generate", request).status >= 500
        server.process.wait(10)
        assert "model.safetensors" in server.log


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("flash-next", {"hc_count": 2}),
        ("flash-next", {"output_gate_type": "relu"}),
        ("flash-next", {"indexer_kv_heads": 2}),
        ("flash-next", {"indexer_compress_ratio": 3}),
        ("glm-flash", {"qk_rope_head_dim": 64}),
        ("glm-flash", {"index_kpool_always_select_tail": False}),
        ("glm-flash", {"indexer_types": ["full", "shared", "full"]}),
        ("glm-flash", {"mhc": False}),
        ("v41", {"compress_ratios": [0, 4, 4, 1, 1, 1]}),
        ("v41", {"kv_source_layer_ids": [1]}),
        ("v41", {"engram_num_embeddings": [1000, 1000]}),
    ],
    ids=str,
)
def test_settings_that_would_change_the_maths_are_refused(subjects, tmp_path, name, keys):
    checkpoint = subjects(name).checkpoint
    config = copy.deepcopy(checkpoint.config)
    config.get("text_config", config).update(keys)
    assert next(iter(keys)) in complaint(replace(checkpoint, config=config).write(tmp_path))
