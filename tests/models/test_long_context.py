"""On the GPU, contexts as long as a coding agent's agree with transformers.

Each test measures its own tolerance, by imitating the GPU's rounding in the oracle, and plants a fault that exceeds it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

from support import expert_families as families
from support import faults, gqa_checkpoints, noise, v4_checkpoints
from support.agreement import TOP_LOGPROBS, Distance, Transcript, assert_agrees, distance
from support.checkpoint import Checkpoint
from support.oracle import Oracle, Prediction
from support.patches import Change, Patches
from support.setups import GPU, gpu_with
from support.subject import random_tokens
from support.workloads import SEED_DECIDES

GROUPED_TOKENS = 100_000
LATENT_TOKENS = 16_384
SCORED = 1500  # positions at the end of each prompt
DECODED = 48
DEVICE = "cuda"
ORACLE_ROWS = 512
# With as many picks as experts, no router can flip, and spoil a key that later positions attend to.
SMALL = {"max_position_embeddings": 131_072, "num_experts_per_tok": 2}


class GpuOracle(Oracle):
    """Still in FP32. On the CPU, these lengths take minutes."""

    def predict_with(self, tokens, *changes):
        self.model.to(DEVICE)
        with torch.device(DEVICE):
            prediction = super().predict_with(tokens, *changes)
        torch.cuda.empty_cache()  # for the next server
        return Prediction(prediction.logits.cpu(), prediction.steady.cpu())


class BlockwiseOracle(GpuOracle):
    """Runs transformers' attention for some rows at a time. All the scores would take 40 GB a head."""

    def predict_with(self, tokens, *changes):
        def attend(inner, layer, queries, keys, values, _mask, *args, **kwargs):
            positions = torch.arange(len(tokens))
            blocks = []
            # The largest block is first, so that the others reuse its memory.
            for first in reversed(range(0, len(tokens), ORACLE_ROWS)):
                end = first + ORACLE_ROWS
                mask = torch.where(positions[None, :end] > positions[first:end, None], -torch.inf, 0.0)[None, None]
                seen = (keys[:, :, :end], values[:, :, :end])
                blocks.append(inner(layer, queries[:, :, first:end], *seen, mask, *args, **kwargs)[0])
            return torch.cat(blocks[::-1], dim=1), None

        with Patches(self.model) as patches:
            patches.replace(patches.source, "create_causal_mask", lambda *_, **__: None)
            patches.wrap_attention(attend)
            return super().predict_with(tokens, *changes)


def one_page_in_eight_is_stale(patches):
    def attend(inner, layer, queries, keys, values, *args, **kwargs):
        values = values.clone()
        stale = torch.arange(values.shape[2] - 2 * SCORED) // 128 % 8 == 7
        values[:, :, stale.nonzero().flatten()] = values[:, :, 5:6].clone()
        return inner(layer, queries, keys, values, *args, **kwargs)

    patches.wrap_attention(attend)


def sharpened(checkpoint, query_tensor):
    """Without large scores, attention over so many keys is their mean, and hides any fault."""
    names = [name for name in checkpoint.tensors if name.endswith(query_tensor + ".weight")]
    assert names
    checkpoint.tensors |= {name: 2 * checkpoint.tensors[name] for name in names}
    return checkpoint


@dataclass(frozen=True)
class Case:
    make: Callable[[], Checkpoint]
    tokens: int = GROUPED_TOKENS
    fault: Change = one_page_in_eight_is_stale
    fp8_cache: bool = False
    oracle: type[Oracle] = BlockwiseOracle


def minimax():
    return sharpened(families.minimax_m2(num_local_experts=2, **SMALL), "q_norm")


def qwen3(head_dim):
    heads = {"head_dim": head_dim, "num_attention_heads": 4}
    return sharpened(gqa_checkpoints.qwen3_moe(num_experts=2, **heads, **SMALL), "q_norm")


V32 = partial(families.deepseek_v32, index_topk=2048, index_n_heads=4, num_hidden_layers=1, **SMALL)
sparse = partial(Case, tokens=LATENT_TOKENS, fault=faults.indexer_ignored, oracle=GpuOracle)
CASES = {
    "minimax": Case(minimax),
    "minimax-fp8-cache": Case(minimax, fp8_cache=True),
    "glm": Case(lambda: sharpened(families.glm45(n_routed_experts=2, **SMALL), "q_norm")),
    "qwen3-64": Case(partial(qwen3, 64)),
    "qwen3-256": Case(partial(qwen3, 256)),
    "kimi": Case(lambda: sharpened(families.kimi_k2(n_routed_experts=2, **SMALL), "q_b_proj"), LATENT_TOKENS),
    "v32": sparse(V32),
    "v32-fp8-cache": sparse(V32, fp8_cache=True),
    "v4": sparse(partial(v4_checkpoints.long_context, max_position_embeddings=131_072)),
}


def score_ends(server, prompts, new_tokens):
    """Gives a transcript of each prompt's last positions and of its output, and how many of its tokens were cached."""
    sampling = [{"max_new_tokens": count, "sampling_seed": 0, **SEED_DECIDES} for count in new_tokens]
    scoring = {"return_logprob": True, "top_logprobs_num": TOP_LOGPROBS}
    scoring["logprob_start_len"] = [len(prompt) - SCORED for prompt in prompts]
    scoring["cache_salt"] = [str(index) for index in range(len(prompts))]  # or one would wait for another's prefix
    replies = server.post("/generate", {"input_ids": prompts, "sampling_params": sampling, **scoring})
    return [
        (Transcript.of_reply(prompt[-SCORED:], reply), reply["meta_info"]["cached_tokens"])
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


def part_of(prediction, span):
    return Prediction(prediction.logits[span], prediction.steady[span])


@pytest.mark.parametrize(
    ("name", "setup"),
    [
        *(GPU.param(name) for name in CASES if name != "glm"),
        gpu_with(1).chunked(5003).param("glm"),
        gpu_with(1).in_ranks(2).param("minimax"),
        GPU.in_ranks(2).chunked(3001).param("kimi"),
    ],
)
def test_ragged_prompts_and_then_a_cached_prefix(tmp_path, name, setup):
    case = CASES[name]
    checkpoint = case.make()
    prompt = random_tokens(case.tokens - DECODED, seed=0)
    # The others are its prefixes, so that one run of the oracle serves all.
    lengths = [len(prompt), len(prompt) // 3 + 17, 4099, 2 * len(prompt) // 3 + 1]
    flags = ["--max-total-tokens", 2 * case.tokens, *(["--kv-cache-dtype", "fp8_e4m3"] if case.fp8_cache else [])]
    with setup.serve(checkpoint.write(tmp_path), *flags) as server:
        results = score_ends(server, [prompt[:length] for length in lengths[:3]], [DECODED, 0, 0])
        results += score_ends(server, [prompt[: lengths[3]]], [0])
    assert results[3][1] > case.tokens / 2, "the last prompt should come from the prefix cache"

    tokens = prompt[:-SCORED] + results[0][0].tokens
    spans = [slice(length - SCORED, length + (DECODED if length == len(prompt) else 0)) for length in lengths]
    oracle = case.oracle.of_checkpoint(checkpoint, case.fp8_cache)
    expected = oracle.predict(tokens)

    def effects_of(change):
        changed = oracle.predict_with(tokens, change)
        transcripts = [Transcript.of_prediction(tokens[span], part_of(changed, span)) for span in spans]
        return [
            distance(transcript, part_of(expected, span)) for transcript, span in zip(transcripts, spans, strict=True)
        ]

    rounding = effects_of(noise.imitate(setup.rounding, checkpoint.integer_weights, 0, case.fp8_cache))
    tolerance = Distance(*(2.5 * max(each) for each in zip(*rounding, strict=True)))
    fault = effects_of(case.fault)[0]
    found = [
        distance(transcript, part_of(expected, span)) for (transcript, _), span in zip(results, spans, strict=True)
    ]
    print(f"{name}: tolerance {tolerance}; planted fault {fault}; found", *found, sep="  ")
    assert fault.exceeds(Distance(1.5 * tolerance.stretch, 1.5 * tolerance.single))
    for (transcript, _), span in zip(results, spans, strict=True):
        assert_agrees(transcript, part_of(expected, span), tolerance, f"{name}, positions from {span.start}")
