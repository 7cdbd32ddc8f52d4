"""Mistakes to plant in the oracle. A tolerance that lets one of them through is too wide."""

from collections.abc import Callable
from typing import Any

import torch

from support import oracle, plain_v41
from support.number_formats import hadamard, round_bf16, round_int8
from support.patches import Patches

BOUNDARY = 133  # where the faults of a single chunk boundary strike; inside a block of 4 and a block of 128


# Any family


def one_token_rotated_one_late(patches: Patches) -> None:
    def shifted(inner: Any, x: torch.Tensor, position_ids: torch.Tensor, **kwargs: Any) -> Any:
        return inner(x, position_ids + (position_ids == BOUNDARY), **kwargs)

    patches.wrap_forward("model.rotary_emb", shifted)


def one_stale_cache_row(patches: Patches) -> None:
    def attend(inner: Any, layer: Any, queries: Any, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        keys, values = keys.clone(), values.clone()
        keys[:, :, BOUNDARY], values[:, :, BOUNDARY] = keys[:, :, 5], values[:, :, 5]
        return inner(layer, queries, keys, values, *args, **kwargs)

    patches.wrap_attention(attend)


def last_expert_missing(patches: Patches) -> None:
    def experts(inner: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return inner(hidden, chosen, weights * (chosen != inner.__self__.num_experts - 1))

    patches.wrap_forward(".experts", experts)


def one_layer_loses_its_last_pick(patches: Patches) -> None:
    def experts(inner: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return inner(hidden, chosen, weights * (weights > weights.amin(-1, keepdim=True)))

    patches.wrap(patches.modules(".experts")[-1], "forward", experts)


def one_token_loses_a_pick(patches: Patches) -> None:
    def experts(inner: Any, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        weights = weights.clone()
        weights[-2, weights[-2].argmin()] = 0
        return inner(hidden, chosen, weights)

    patches.wrap_forward(".experts", experts)


def gate_and_up_swapped(patches: Patches) -> None:
    patches.change_weights("gate_up_proj", lambda weight: weight.roll(weight.shape[1] // 2, 1))


# The grouped-query family


def token_blind_to_itself(patches: Patches) -> None:
    def attend(inner: Any, layer: Any, queries: Any, keys: Any, values: Any, mask: Any, **kwargs: Any) -> Any:
        mask = mask.clone()
        mask[0, 0, 1:, 1:].fill_diagonal_(-torch.inf)
        return inner(layer, queries, keys, values, mask, **kwargs)

    patches.wrap_attention(attend)


def rope_scaling_ignored(patches: Patches) -> None:
    rotary = patches.model.model.rotary_emb
    patches.replace(rotary, "inv_freq", rotary.compute_default_rope_parameters(patches.model.config)[0])


def yarn_gain_ignored(patches: Patches) -> None:
    patches.set("rotary_emb", "attention_scaling", 1.0)


def key_norm_weight_ignored(patches: Patches) -> None:
    patches.change_weights("k_norm.weight", torch.ones_like)


def renormalisation_toggled(patches: Patches) -> None:
    patches.set("mlp.gate", "norm_topk_prob", not patches.model.config.norm_topk_prob)


def usual_score_scale(patches: Patches) -> None:
    patches.set("self_attn", "scaling", patches.modules("self_attn")[0].head_dim ** -0.5)


# Biased routers and latent attention


def groups_ignored(patches: Patches) -> None:
    patches.set("mlp.gate", "topk_group", patches.model.config.n_group)


def groups_masked_with_zero(patches: Patches) -> None:
    def route(inner: Any, hidden: torch.Tensor) -> Any:
        with Patches(patches.model) as within:
            within.wrap(torch.Tensor, "masked_fill", lambda fill, scores, mask, _value: fill(scores, mask, 0))
            return inner(hidden)

    patches.wrap_forward("mlp.gate", route)


def yarn_gain_left_out_of_the_score_scale(patches: Patches) -> None:
    patches.set("self_attn", "scaling", patches.model.config.qk_head_dim**-0.5)


def latent_pairs_half_split(patches: Patches) -> None:
    patches.replace(patches.source, "apply_rotary_pos_emb_interleave", patches.source.apply_rotary_pos_emb)


def indexer_pairs_adjacent(patches: Patches) -> None:
    patches.replace(patches.source, "apply_rotary_pos_emb", patches.source.apply_rotary_pos_emb_interleave)


def indexer_pairs_half_split(patches: Patches) -> None:
    def rotate(inner: Any, queries: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("unsqueeze_dim") == 2:  # as only the indexer has it
            queries, keys = (x.unflatten(-1, (2, -1)).mT.flatten(-2) for x in (queries, keys))
        return inner(queries, keys, *args, **kwargs)

    patches.wrap(patches.source, "apply_rotary_pos_emb_interleave", rotate)


def shared_layers_see_every_token(patches: Patches) -> None:
    def attend(inner: Any, *args: Any, prev_topk_indices: Any, **kwargs: Any) -> Any:
        tokens = kwargs["hidden_states"].shape[1]
        return inner(*args, prev_topk_indices=torch.arange(tokens).expand(1, tokens, tokens), **kwargs)

    patches.wrap_forward("self_attn", attend)


def indexer_key_bias_ignored(patches: Patches) -> None:
    patches.change_weights("k_norm.bias", torch.zeros_like)


def keys_normalised_head_by_head(patches: Patches) -> None:
    def norm(inner: Any, keys: torch.Tensor) -> torch.Tensor:
        heads = keys.unflatten(-1, (-1, patches.model.config.head_dim))
        return inner((heads / heads.norm(dim=-1, keepdim=True)).flatten(-2))

    patches.wrap_forward("k_norm", norm)


def whole_head_rotated(patches: Patches) -> None:
    config = patches.model.config
    theta = config.rope_parameters["rope_theta"]
    patches.set("rotary_emb", "inv_freq", theta ** -torch.arange(0, 1, 2 / config.head_dim))


def key_bias_ignored(patches: Patches) -> None:
    patches.change_weights("k_proj.bias", torch.zeros_like)


def up_half_as_large_again(patches: Patches) -> None:
    """As if it took another projection's global scale."""

    def enlarged(weight: torch.Tensor) -> torch.Tensor:
        gate, up = weight.chunk(2, 1)
        return torch.cat([gate, 1.5 * up], 1)

    patches.change_weights("experts.gate_up_proj", enlarged)


# Linear attention


def _change_delta_rule(patches: Patches, change: Callable[[dict[str, torch.Tensor]], None]) -> None:
    """Each input is [1, position, value head, ...]."""

    def rule(inner: Any, query: Any, key: Any, value: Any, g: Any, beta: Any, **kwargs: Any) -> Any:
        inputs = {"query": query.clone(), "key": key.clone(), "value": value, "g": g.clone(), "beta": beta.clone()}
        change(inputs)
        return inner(**inputs, **kwargs)

    patches.wrap_delta_rule(rule)


def state_lost_at_one_boundary(patches: Patches) -> None:
    _change_delta_rule(patches, lambda inputs: inputs["g"][:, BOUNDARY].fill_(-50))


def one_token_left_out_of_the_state(patches: Patches) -> None:
    _change_delta_rule(patches, lambda inputs: inputs["beta"][:, BOUNDARY].fill_(0))


def key_heads_tiled(patches: Patches) -> None:
    heads = patches.model.config.linear_num_key_heads

    def tile(inputs: dict[str, torch.Tensor]) -> None:
        for name in ("query", "key"):
            inputs[name] = inputs[name].unflatten(2, (heads, -1)).transpose(2, 3).flatten(2, 3)

    _change_delta_rule(patches, tile)


def decay_bias_ignored(patches: Patches) -> None:
    patches.change_weights("dt_bias", torch.zeros_like)


def filter_inputs_lost_at_one_boundary(patches: Patches) -> None:
    def in_two_parts(inner: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.cat([inner(part, *args, **kwargs) for part in x.tensor_split([BOUNDARY], -1)], -1)

    patches.wrap(patches.source, "causal_conv1d_fn", in_two_parts)


def attention_gate_ignored(patches: Patches) -> None:
    head = patches.model.config.head_dim
    is_query = torch.arange(2 * head * patches.model.config.num_attention_heads) // head % 2 == 0
    patches.change_weights("q_proj.weight", lambda weight: weight * is_query[:, None])


def shared_expert_gate_ignored(patches: Patches) -> None:
    patches.change_weights("shared_expert_gate.weight", torch.zeros_like)


# Qwen3.8-Flash-Next


def every_block_seen(patches: Patches) -> None:
    patches.set("indexer", "token_budget", 1024)
    patches.set("indexer", "block_topk", 256)


def block_keys_not_rotated(patches: Patches) -> None:
    def rotate(inner: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return x if x.dim() == 3 else inner(x, *args, **kwargs)

    patches.wrap(patches.source, "apply_rotary_pos_emb", rotate)


def output_gated_by_silu(patches: Patches) -> None:
    patches.set("linear_attn.norm", "activation", "silu")


def blocks_written_evenly(patches: Patches) -> None:
    patches.change_weights("block_inject_weight.weight", torch.zeros_like)


def input_mixed_evenly(patches: Patches) -> None:
    patches.change_weights("connection.input_mix_weight_up.weight", torch.zeros_like)


def ngram_cut_at_one_boundary(patches: Patches) -> None:
    def in_two_parts(inner: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
        return torch.cat([inner(part, cache) for part in ids.tensor_split([BOUNDARY], 1)], 1)

    patches.wrap_forward("ple_embedding", in_two_parts)


def table_filter_one_tap_short(patches: Patches) -> None:
    patches.change_weights("ple.conv1d.weight", lambda taps: taps.index_fill(-1, torch.tensor(0), 0))


# GLM-5.3-Flash


def one_decay_for_each_head(patches: Patches) -> None:
    _change_delta_rule(patches, lambda inputs: inputs["g"].copy_(inputs["g"][..., :1].clone()))


def pool_bias_ignored(patches: Patches) -> None:
    patches.change_weights("index_kpool_compress_ape", torch.zeros_like)


def tail_not_seen(patches: Patches) -> None:
    def select(inner: Any, picks: torch.Tensor, *args: Any) -> torch.Tensor:
        both = inner(picks, *args)
        both[:, BOUNDARY:, picks.shape[-1] :] = -1
        return both

    for indexer in patches.modules("indexer"):
        patches.wrap(indexer, "append_visible_tail", select)


def nothing_clamped(patches: Patches) -> None:
    for module in patches.model.modules():
        if hasattr(module, "swiglu_limit"):
            patches.replace(module, "swiglu_limit", torch.inf)


# DeepSeek-V4.1


def blocks_mixed_by_their_own_connection(patches: Patches) -> None:
    patches.replace(plain_v41, "input_shares", lambda _earlier, own: own)


def candidates_ignored(patches: Patches) -> None:
    patches.replace(patches.config, "candidate_topk_blocks", 1 << 20)


def pairs_pooled_evenly(patches: Patches) -> None:
    patches.change_weights("wgate.weight", torch.zeros_like)


def index_key_norm_ignored(patches: Patches) -> None:
    patches.change_weights("k_norm.weight", torch.ones_like)


def entries_not_rounded(patches: Patches) -> None:
    patches.replace(plain_v41, "round_e2m1_by_16", round_bf16)


def engram_gate_ignored(patches: Patches) -> None:
    patches.change_weights("q_weight", torch.zeros_like)


def tokens_hashed_without_their_classes(patches: Patches) -> None:
    patches.replace(patches.model, "classes", torch.arange(patches.config.vocab_size))


# DeepSeek-V4


def routed_experts_not_clamped(patches: Patches) -> None:
    patches.set("mlp.experts", "limit", torch.inf)


def shared_expert_not_clamped(patches: Patches) -> None:
    patches.set("shared_experts", "limit", torch.inf)


def nibbles_swapped(patches: Patches) -> None:
    patches.change_weights("0.mlp.experts.down_proj", lambda weight: weight.unflatten(-1, (-1, 2)).flip(-1).flatten(-2))


def one_int8_scale_per_row(patches: Patches) -> None:
    patches.wrap_forward("mlp.experts", lambda inner, x, *routing: inner(round_int8(x, x.shape[-1]), *routing))


def bias_used_in_the_weights(patches: Patches) -> None:
    def route(inner: Any, hidden: torch.Tensor, *ids: torch.Tensor) -> Any:
        router = inner.__self__
        logits, weights, chosen = inner(hidden, *ids)
        if not ids:
            weights = (router.score_fn(logits) + router.e_score_correction_bias).gather(1, chosen)
            weights *= router.routed_scaling_factor / weights.sum(-1, keepdim=True)
        return logits, weights, chosen

    patches.wrap_forward("mlp.gate", route)


def bias_ignored(patches: Patches) -> None:
    patches.change_weights("e_score_correction_bias", torch.zeros_like)


def no_sink(patches: Patches) -> None:
    patches.change_weights("sinks", lambda sinks: torch.full_like(sinks, -torch.inf))


def window_one_short(patches: Patches) -> None:
    patches.replace(patches.model.config, "sliding_window", 127)


def window_one_long(patches: Patches) -> None:
    patches.replace(patches.model.config, "sliding_window", 129)


def wrong_theta(patches: Patches) -> None:
    patches.set("rotary_emb", "compress_inv_freq", patches.model.model.rotary_emb.main_inv_freq)


def no_yarn(patches: Patches) -> None:
    theta = patches.model.config.compress_rope_theta
    patches.set("rotary_emb", "compress_inv_freq", theta ** -torch.arange(0, 1, 2 / oracle.ROTATED_DIMS))


def yarn_gain_in_the_score_scale(patches: Patches) -> None:
    patches.set("self_attn", "scaling", 1.277**2 / patches.model.config.head_dim**0.5)


def entries_rotated_at_their_index(patches: Patches) -> None:
    for compressor in patches.modules("compressor"):

        def rotary(inner: Any, x: Any, position_ids: Any, ratio: int = compressor.compress_rate, **kwargs: Any) -> Any:
            return inner(x, position_ids // ratio, **kwargs)

        patches.wrap(compressor.rotary_emb, "forward", rotary)


def entries_seen_one_token_late(patches: Patches) -> None:
    def compress(inner: Any, *args: Any) -> Any:
        entries, mask = inner(*args)
        for entry in range(entries.shape[2]):
            mask[0, 0, (entry + 1) * inner.__self__.compress_rate - 1, entry] = -torch.inf
        return entries, mask

    patches.wrap_forward("compressor", compress)


def compressor_bias_ignored(patches: Patches) -> None:
    patches.change_weights("compressor.position_bias", torch.zeros_like)


def pending_tokens_lost_at_one_boundary(patches: Patches) -> None:
    for compressor in patches.modules("compressor"):
        lost = torch.arange(BOUNDARY - BOUNDARY % compressor.compress_rate, BOUNDARY)
        patches.wrap(compressor.kv_proj, "forward", lambda inner, x, lost=lost: inner(x).index_fill(1, lost, 0))


def indexer_ignored(patches: Patches) -> None:
    patches.set("indexer", "index_topk", 1 << 20)


def hadamard_on_queries_only(patches: Patches) -> None:
    # The transform is its own inverse.
    patches.wrap_forward("indexer.scorer", lambda inner, queries, keys, hidden: inner(queries, hadamard(keys), hidden))


def indexer_not_rounded(patches: Patches) -> None:
    patches.replace(oracle, "round_e2m1_by_32", lambda x: x)


def cache_not_rounded(patches: Patches) -> None:
    patches.replace(oracle, "round_e4m3", lambda x, *_: round_bf16(x))


def sinkhorn_transposed(patches: Patches) -> None:
    patches.change_output("_hc", lambda mix: (mix[0], mix[1].transpose(-1, -2), mix[2]))


def sinkhorn_one_round_short(patches: Patches) -> None:
    patches.set("_hc", "hc_sinkhorn_iters", patches.model.config.hc_sinkhorn_iters - 1)


def streams_read_evenly(patches: Patches) -> None:
    patches.wrap_forward("_hc", lambda inner, streams: (*inner(streams)[:2], streams.mean(2)))
