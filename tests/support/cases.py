"""Every small checkpoint, with its tolerances and the faults that they must catch.

A tolerance is at least twice the worst noise that `python -m support.calibrate` measures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support import expert_families as families
from support import faults, gqa_checkpoints, hybrid_checkpoints, v4_checkpoints, v41_checkpoints
from support.agreement import Distance
from support.checkpoint import Checkpoint
from support.converted import with_converted_experts
from support.gguf_checkpoints import EVERY_TYPE, NARROW_TYPES, as_gguf, with_gguf_experts
from support.glm5_next_checkpoints import QUANTISED as GLM_FLASH_QUANTISED
from support.glm5_next_checkpoints import glm53_flash
from support.noise import Rounding
from support.patches import Change
from support.quantisers import PROJECTIONS, by_compressed_tensors, fp8_blocks, fp8_rows, modelopt_nvfp4
from support.quantisers import ROUTED as ROUTED_EXPERTS
from support.qwen4_checkpoints import flash_next, with_fp8_table


@dataclass(frozen=True)
class Case:
    make: Callable[[], Checkpoint]
    tolerances: dict[Rounding, Distance]
    faults: tuple[Change, ...]  # must exceed even the widest tolerance
    fine_faults: tuple[Change, ...] = ()  # as small as the GPU's noise; must exceed the FP32 tolerance
    prompt_length: int = 400
    fp8_cache: bool = False


def tolerances(
    *, fp32: tuple[float, float], int8: tuple[float, float] | None = None, gpu: tuple[float, float]
) -> dict[Rounding, Distance]:
    """Without 4-bit or integer weights, nothing is rounded to 8 bits."""
    return {Rounding.FP32: Distance(*fp32), Rounding.INT8: Distance(*(int8 or fp32)), Rounding.GPU: Distance(*gpu)}


DENSE = tolerances(fp32=(0.03, 0.09), gpu=(0.055, 0.21))
ROUTED = tolerances(fp32=(0.04, 0.3), gpu=(0.065, 0.45))
BIASED = tolerances(fp32=(0.012, 0.04), gpu=(0.05, 0.05))
INTEGER = tolerances(fp32=(0.012, 0.07), int8=(0.06, 0.11), gpu=(0.06, 0.11))
HYBRID = tolerances(fp32=(0.008, 0.02), gpu=(0.025, 0.05))
FLASH_NEXT = tolerances(fp32=(0.014, 0.02), gpu=(0.03, 0.06))
GLM_FLASH = tolerances(fp32=(0.004, 0.008), gpu=(0.018, 0.03))

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
LINEAR_ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5000.0}  # as transformers 5 writes it
YARN_ROPE = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}

CASES = {
    "v4": Case(
        v4_checkpoints.flash,
        tolerances(fp32=(0.018, 0.065), int8=(0.042, 0.085), gpu=(0.07, 0.12)),
        faults=(
            faults.routed_experts_not_clamped,
            faults.shared_expert_not_clamped,
            faults.gate_and_up_swapped,
            faults.nibbles_swapped,
            faults.last_expert_missing,
            faults.bias_ignored,
            faults.no_sink,
            faults.window_one_short,
            faults.window_one_long,
            faults.one_stale_cache_row,
            faults.wrong_theta,
            faults.no_yarn,
            faults.yarn_gain_in_the_score_scale,
            faults.entries_rotated_at_their_index,
            faults.entries_seen_one_token_late,
            faults.compressor_bias_ignored,
            faults.pending_tokens_lost_at_one_boundary,
            faults.indexer_ignored,
            faults.sinkhorn_transposed,
        ),
        fine_faults=(faults.cache_not_rounded,),
    ),
    "v4-0731": Case(
        v4_checkpoints.flash_0731,
        tolerances(fp32=(0.018, 0.065), int8=(0.04, 0.085), gpu=(0.15, 0.12)),
        faults=(faults.bias_used_in_the_weights, faults.indexer_ignored, faults.hadamard_on_queries_only),
        fine_faults=(faults.indexer_not_rounded,),
    ),
    "v4-fp8": Case(
        v4_checkpoints.fp8_experts,
        tolerances(fp32=(0.01, 0.03), gpu=(0.055, 0.12)),
        faults=(faults.routed_experts_not_clamped, faults.streams_read_evenly, faults.sinkhorn_one_round_short),
    ),
    "v4-all-heads": Case(
        v4_checkpoints.all_heads,
        tolerances(fp32=(0.005, 0.02), int8=(0.02, 0.05), gpu=(0.21, 0.07)),
        faults=(faults.hadamard_on_queries_only,),
    ),
    "v4-pro": Case(
        v4_checkpoints.pro,
        tolerances(fp32=(0.01, 0.02), int8=(0.021, 0.05), gpu=(0.045, 0.09)),
        faults=(faults.entries_seen_one_token_late, faults.no_sink),
        prompt_length=280,
    ),
    "v4-outliers": Case(
        v4_checkpoints.expert_outliers,
        tolerances(fp32=(0.002, 0.01), int8=(0.08, 0.31), gpu=(0.08, 0.31)),
        faults=(faults.one_int8_scale_per_row,),
    ),
    "v4-long": Case(
        v4_checkpoints.long_context,
        tolerances(fp32=(0.003, 0.03), int8=(0.012, 0.04), gpu=(0.07, 0.13)),
        faults=(faults.indexer_ignored, faults.no_yarn),
        prompt_length=2600,
    ),
    # Its indexer leaves nothing out, so that no flipped choice adds to the noise.
    "v4-every-entry": Case(
        partial(v4_checkpoints.flash, index_topk=512, n_routed_experts=16),
        tolerances(fp32=(0.015, 0.085), int8=(0.04, 0.11), gpu=(0.075, 0.19)),
        faults=(faults.pending_tokens_lost_at_one_boundary, faults.one_stale_cache_row),
        prompt_length=1300,
    ),
    "qwen3": Case(
        gqa_checkpoints.qwen3_moe,
        ROUTED,
        faults=(faults.key_norm_weight_ignored, faults.renormalisation_toggled, faults.last_expert_missing),
    ),
    "qwen3-fp8": Case(
        partial(gqa_checkpoints.qwen3_moe, quantization_config=gqa_checkpoints.FP8_CONFIG),
        ROUTED,
        faults=(faults.gate_and_up_swapped, faults.one_stale_cache_row),
    ),
    "qwen3-dense-layer": Case(
        partial(gqa_checkpoints.qwen3_moe, mlp_only_layers=[0]), ROUTED, faults=(faults.last_expert_missing,)
    ),
    "qwen3-dense": Case(
        gqa_checkpoints.qwen3, DENSE, faults=(faults.key_norm_weight_ignored, faults.one_stale_cache_row)
    ),
    "granite": Case(gqa_checkpoints.granite_moe, ROUTED, faults=(faults.usual_score_scale, faults.gate_and_up_swapped)),
    "olmoe": Case(
        gqa_checkpoints.olmoe, ROUTED, faults=(faults.key_norm_weight_ignored, faults.renormalisation_toggled)
    ),
    "llama": Case(
        gqa_checkpoints.llama,
        DENSE,
        faults=(faults.token_blind_to_itself, faults.one_stale_cache_row, faults.one_token_rotated_one_late),
    ),
    "llama-tied": Case(
        partial(gqa_checkpoints.llama, tie_word_embeddings=True), DENSE, faults=(faults.one_stale_cache_row,)
    ),
    "llama3-rope": Case(
        partial(gqa_checkpoints.llama, rope_scaling=LLAMA3_ROPE), DENSE, faults=(faults.rope_scaling_ignored,)
    ),
    "llama-long": Case(
        partial(gqa_checkpoints.llama, rope_parameters=LINEAR_ROPE),
        DENSE,
        faults=(faults.rope_scaling_ignored, faults.one_stale_cache_row),
        prompt_length=1300,
    ),
    "llama-yarn": Case(
        partial(gqa_checkpoints.llama, rope_scaling=YARN_ROPE),
        DENSE,
        faults=(faults.rope_scaling_ignored, faults.yarn_gain_ignored),
    ),
    "v32": Case(
        lambda: fp8_blocks(families.deepseek_v32()),
        BIASED,
        faults=(
            faults.groups_ignored,
            faults.groups_masked_with_zero,
            faults.bias_ignored,
            faults.yarn_gain_left_out_of_the_score_scale,
            faults.rope_scaling_ignored,
            faults.latent_pairs_half_split,
            faults.indexer_ignored,
            faults.indexer_pairs_adjacent,
            faults.indexer_key_bias_ignored,
        ),
    ),
    "v32-fp8-cache": Case(
        lambda: fp8_blocks(families.deepseek_v32()),
        tolerances(fp32=(0.03, 0.035), gpu=(0.2, 0.1)),
        faults=(faults.indexer_pairs_adjacent,),
        fine_faults=(faults.cache_not_rounded,),
        fp8_cache=True,
    ),
    "v32-long": Case(
        lambda: families.deepseek_v32(
            index_topk=2048, index_n_heads=4, num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1
        ),
        tolerances(fp32=(0.006, 0.02), gpu=(0.015, 0.04)),
        faults=(faults.indexer_ignored,),
        prompt_length=2600,
    ),
    "v32-amxint4": Case(
        lambda: with_converted_experts(fp8_blocks(families.deepseek_v32()), bits=4, parts=2),
        INTEGER,
        faults=(faults.last_expert_missing,),
    ),
    "v3-amxint8": Case(
        lambda: with_converted_experts(families.deepseek_v3(), bits=8, parts=4, merged=False),
        INTEGER,
        faults=(faults.last_expert_missing,),
    ),
    "kimi-int4": Case(
        lambda: by_compressed_tensors(families.kimi_k2(), "W4A16", ROUTED_EXPERTS, group_size=32),
        INTEGER,
        faults=(faults.last_expert_missing, faults.rope_scaling_ignored),
    ),
    "glm5": Case(
        lambda: fp8_blocks(families.glm5()),
        tolerances(fp32=(0.012, 0.04), gpu=(0.065, 0.05)),
        faults=(faults.indexer_pairs_half_split, faults.shared_layers_see_every_token, faults.indexer_key_bias_ignored),
    ),
    "glm5-bf16": Case(families.glm5, BIASED, faults=(faults.shared_layers_see_every_token,)),
    "minimax": Case(
        lambda: fp8_blocks(families.minimax_m2()),
        BIASED,
        faults=(faults.keys_normalised_head_by_head, faults.whole_head_rotated, faults.bias_ignored),
    ),
    "minimax-wide": Case(
        lambda: fp8_blocks(families.minimax_m2(intermediate_size=512)), BIASED, faults=(faults.last_expert_missing,)
    ),
    "minimax-fp8-cache": Case(
        lambda: fp8_blocks(families.minimax_m2(num_hidden_layers=1)),
        tolerances(fp32=(0.005, 0.03), gpu=(0.03, 0.07)),
        faults=(faults.keys_normalised_head_by_head,),
        fine_faults=(faults.cache_not_rounded,),
        fp8_cache=True,
    ),
    "glm": Case(
        lambda: fp8_rows(families.glm45()),
        BIASED,
        faults=(faults.key_bias_ignored, faults.key_norm_weight_ignored, faults.whole_head_rotated),
    ),
    "glm-air": Case(families.glm45_air, BIASED, faults=(faults.key_bias_ignored, faults.renormalisation_toggled)),
    "glm-air-int4": Case(
        lambda: by_compressed_tensors(families.glm45_air(intermediate_size=384), "W4A16", PROJECTIONS),
        INTEGER,
        faults=(faults.last_expert_missing,),
    ),
    "glm-nvfp4": Case(
        lambda: modelopt_nvfp4(families.glm45(intermediate_size=336, moe_intermediate_size=304)),
        INTEGER,
        faults=(faults.up_half_as_large_again,),
    ),
    "glm-nvfp4-packed": Case(
        lambda: by_compressed_tensors(families.glm45(), "NVFP4", PROJECTIONS),
        INTEGER,
        faults=(faults.up_half_as_large_again,),
    ),
    "qwen35": Case(
        hybrid_checkpoints.qwen35_moe,
        HYBRID,
        faults=(
            faults.state_lost_at_one_boundary,
            faults.filter_inputs_lost_at_one_boundary,
            faults.key_heads_tiled,
            faults.decay_bias_ignored,
            faults.attention_gate_ignored,
            faults.shared_expert_gate_ignored,
            faults.one_stale_cache_row,
            faults.one_token_left_out_of_the_state,
        ),
    ),
    "qwen35-dense": Case(hybrid_checkpoints.qwen35_dense, HYBRID, faults=(faults.state_lost_at_one_boundary,)),
    "qwen35-nvfp4": Case(
        lambda: modelopt_nvfp4(hybrid_checkpoints.qwen35_moe()),
        INTEGER,
        faults=(faults.state_lost_at_one_boundary, faults.up_half_as_large_again),
    ),
    "qwen35-gguf": Case(
        lambda: as_gguf(hybrid_checkpoints.qwen35_moe(), "Q4_K Q6_K Q8_0 Q5_K"),
        tolerances(fp32=(0.014, 0.05), int8=(0.15, 0.45), gpu=(0.15, 0.45)),
        faults=(faults.key_heads_tiled, faults.shared_expert_gate_ignored),
    ),
    "qwen3-next": Case(hybrid_checkpoints.qwen3_next, HYBRID, faults=(faults.key_heads_tiled,)),
    "qwen3-next-fp8": Case(
        lambda: fp8_blocks(hybrid_checkpoints.qwen3_next()), HYBRID, faults=(faults.decay_bias_ignored,)
    ),
    "flash-next": Case(
        flash_next,
        FLASH_NEXT,
        faults=(
            faults.every_block_seen,
            faults.block_keys_not_rotated,
            faults.output_gated_by_silu,
            faults.blocks_written_evenly,
            faults.input_mixed_evenly,
            faults.ngram_cut_at_one_boundary,
            faults.table_filter_one_tap_short,
            faults.state_lost_at_one_boundary,
        ),
    ),
    "flash-next-fp8": Case(
        lambda: fp8_blocks(with_fp8_table(flash_next())), FLASH_NEXT, faults=(faults.every_block_seen,)
    ),
    "flash-next-nvfp4": Case(
        lambda: modelopt_nvfp4(flash_next(), ROUTED_EXPERTS),
        tolerances(fp32=(0.014, 0.02), int8=(0.04, 0.12), gpu=(0.04, 0.12)),
        faults=(faults.up_half_as_large_again,),
    ),
    "flash-next-gguf": Case(
        lambda: as_gguf(flash_next(), "Q4_K Q6_K Q8_0 IQ4_NL Q5_0"),
        tolerances(fp32=(0.03, 0.06), int8=(0.3, 0.75), gpu=(0.3, 0.75)),
        faults=(faults.blocks_written_evenly,),
    ),
    "glm-flash": Case(
        glm53_flash,
        GLM_FLASH,
        faults=(
            faults.one_decay_for_each_head,
            faults.decay_bias_ignored,
            faults.state_lost_at_one_boundary,
            faults.filter_inputs_lost_at_one_boundary,
            faults.indexer_ignored,
            faults.pool_bias_ignored,
            faults.nothing_clamped,
        ),
        fine_faults=(faults.tail_not_seen, faults.sinkhorn_transposed),
    ),
    "glm-flash-fp8": Case(
        lambda: fp8_blocks(glm53_flash(), GLM_FLASH_QUANTISED), GLM_FLASH, faults=(faults.indexer_ignored,)
    ),
    "glm-flash-nvfp4": Case(
        lambda: by_compressed_tensors(glm53_flash(), "NVFP4", ROUTED_EXPERTS),
        INTEGER,
        faults=(faults.up_half_as_large_again,),
    ),
    "glm-flash-gguf": Case(
        lambda: as_gguf(glm53_flash(), "Q4_K Q6_K Q8_0 Q5_K"),
        tolerances(fp32=(0.016, 0.035), int8=(0.16, 0.34), gpu=(0.16, 0.34)),
        faults=(faults.one_decay_for_each_head,),
    ),
    # Its entries and its indexer have 4 bits, so that a little noise before their rounding becomes much.
    "v41": Case(
        v41_checkpoints.flash,
        tolerances(fp32=(0.008, 0.03), int8=(0.18, 0.18), gpu=(0.18, 0.18)),
        faults=(
            faults.blocks_mixed_by_their_own_connection,
            faults.engram_gate_ignored,
            faults.tokens_hashed_without_their_classes,
            faults.last_expert_missing,
        ),
        fine_faults=(
            faults.candidates_ignored,
            faults.pairs_pooled_evenly,
            faults.index_key_norm_ignored,
            faults.window_one_short,
            faults.entries_not_rounded,
        ),
    ),
    "v32-gguf": Case(
        lambda: as_gguf(families.deepseek_v32(), EVERY_TYPE, split_max_tensors=20, small_first_shard=True),
        tolerances(fp32=(0.016, 0.04), int8=(0.22, 0.38), gpu=(0.22, 0.38)),
        faults=(faults.groups_ignored, faults.indexer_ignored, faults.yarn_gain_left_out_of_the_score_scale),
    ),
    "kimi-gguf": Case(
        lambda: as_gguf(families.kimi_k2(model_type="deepseek_v3"), NARROW_TYPES, fuse_gate_up_exps=True),
        INTEGER,
        faults=(faults.rope_scaling_ignored, faults.gate_and_up_swapped),
    ),
    "minimax-gguf": Case(
        lambda: as_gguf(families.minimax_m2(intermediate_size=512, num_local_experts=16), "Q4_K Q4_K Q6_K Q8_0 Q4_K"),
        tolerances(fp32=(0.014, 0.04), int8=(0.1, 0.31), gpu=(0.1, 0.31)),
        faults=(faults.whole_head_rotated,),
    ),
    "glm-gguf": Case(
        lambda: as_gguf(families.glm45_air(), "Q4_K Q6_K Q5_0 IQ4_XS Q8_0"),
        tolerances(fp32=(0.017, 0.055), int8=(0.13, 0.56), gpu=(0.13, 0.56)),
        faults=(faults.key_bias_ignored,),
    ),
    "v4-gguf": Case(
        lambda: as_gguf(v4_checkpoints.flash(n_routed_experts=16), "Q8_0 Q6_K BF16"),
        tolerances(fp32=(0.018, 0.08), int8=(0.25, 0.37), gpu=(0.25, 0.52)),
        faults=(faults.routed_experts_not_clamped, faults.no_yarn),
        # What a GGUF's metadata or names could get subtly wrong. The reference kernels show it.
        fine_faults=(
            faults.window_one_short,
            faults.last_expert_missing,
            faults.bias_used_in_the_weights,
            faults.compressor_bias_ignored,
            faults.sinkhorn_transposed,
            faults.one_stale_cache_row,
        ),
    ),
    "v32-gguf-experts": Case(
        lambda: with_gguf_experts(fp8_blocks(families.deepseek_v32()), "IQ3_XXS IQ2_XXS IQ2_S", split_max_tensors=9),
        INTEGER,
        faults=(faults.last_expert_missing,),
    ),
    "minimax-gguf-experts": Case(
        lambda: with_gguf_experts(fp8_blocks(families.minimax_m2()), "Q4_K Q6_K Q4_K Q2_K Q3_K Q5_K"),
        INTEGER,
        faults=(faults.last_expert_missing,),
    ),
    "glm-gguf-experts": Case(
        lambda: with_gguf_experts(families.glm45(), "IQ4_XS IQ3_S IQ1_M"), INTEGER, faults=(faults.last_expert_missing,)
    ),
    "v4-gguf-experts": Case(
        lambda: with_gguf_experts(v4_checkpoints.flash(n_routed_experts=16), "MXFP4"),
        tolerances(fp32=(0.018, 0.065), int8=(0.04, 0.085), gpu=(0.08, 0.16)),
        faults=(faults.last_expert_missing,),
    ),
}
