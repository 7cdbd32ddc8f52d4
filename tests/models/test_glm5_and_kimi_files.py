"""GLM-5 and Kimi-K2.5 agree with transformers in each way that their configs and tensors are written."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from support import workloads
from support.checkpoint import Checkpoint
from support.gguf_checkpoints import converted_in_f32, rewritten
from support.server import complaint
from support.setups import AMX, AVX512, AVX512_BF16, CPU, gpu_with

assert_serves_as = partial(workloads.assert_serves_as, batches=(workloads.PREFILL, workloads.SHORT))


def with_sharing_as(checkpoint, keys):
    return replace(checkpoint, config={k: v for k, v in checkpoint.config.items() if k != "indexer_types"} | keys)


@pytest.mark.parametrize("keys", [{"index_topk_pattern": "FS"}, {"index_topk_freq": 4, "index_skip_topk_offset": 1}])
def test_glm5_says_in_other_ways_which_layers_share(subjects, tmp_path, keys):
    subject = subjects("glm5")
    assert_serves_as(subject, with_sharing_as(subject.checkpoint, keys).write(tmp_path))


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({}, "layers.1.self_attn.indexer"),
        ({"indexer_types": ["shared", "full"]}, "indexer_types"),
        ({"indexer_types": ["full"]}, "indexer_types"),
        ({"index_topk_pattern": "FX"}, "indexer_types"),
    ],
)
def test_glm5_sharing_that_does_not_fit_the_weights_is_refused(subjects, tmp_path, keys, named):
    assert named in complaint(with_sharing_as(subjects("glm5").checkpoint, keys).write(tmp_path))


def test_glm5_from_llama_cpps_converter(subjects, tmp_path):
    subject = subjects("glm5-bf16")
    file = converted_in_f32(subject.checkpoint, tmp_path)
    assert_serves_as(subject, file)
    # Without the key, a model of GLM-5's context length has an indexer in every layer, which this one lacks.
    older = rewritten(file, tmp_path / "older.gguf", {"glm-dsa.attention.indexer.types": None})
    assert "blk.1.indexer" in complaint(older)


def test_glm5_from_save_pretrained(subjects, tmp_path):
    subject = subjects("glm5-bf16")
    subject.oracle.model.save_pretrained(tmp_path)
    assert_serves_as(subject, tmp_path, "--tokenizer-path", subject.folder)


def as_kimi_k25(checkpoint):
    """As Moonshot publishes it."""
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    tensors = {f"language_model.{name}": tensor for name, tensor in checkpoint.tensors.items()}
    vision = {name: torch.ones(4) for name in ("vision_tower.patch_embed.proj.bias", "mm_projector.proj.0.bias")}
    return Checkpoint(config | {"text_config": checkpoint.config, "vision_config": {}}, tensors | vision)


@pytest.mark.parametrize(
    "setup", [s.param() for s in (CPU, CPU.in_ranks(2), AVX512, AVX512_BF16, AMX, gpu_with(5), gpu_with(5).in_ranks(2))]
)
def test_kimi_k25_as_published(subjects, tmp_path, setup):
    subject = subjects("kimi-int4")
    folder = as_kimi_k25(subject.checkpoint).write(tmp_path, shards=2)
    log = assert_serves_as(subject, folder, "--kt-weight-path", folder, "--kt-method", "RAWINT4", setup=setup)
    assert "Skipping 2 vision tensors" in log


def test_kimi_k25_takes_overrides_as_sglang_nests_them(subjects, tmp_path):
    folder = as_kimi_k25(subjects("kimi-int4").checkpoint).write(tmp_path)
    overrides = json.dumps({"text_config": {"num_hidden_layers": 1}})
    with CPU.serve(folder, "--json-model-override-args", overrides) as server:
        assert "layers after the first 1" in server.log


def test_kimi_k25_from_save_pretrained(subjects, tmp_path):
    subject = subjects("kimi-int4")
    text = subject.oracle.model
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.Kimi_K25Config(
        text_config=copy.deepcopy(text.config),
        vision_config=vision,
        projection_hidden_size=16,
        tie_word_embeddings=False,
    )
    model = transformers.Kimi_K25ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    assert_serves_as(subject, tmp_path, "--tokenizer-path", subject.folder)
