"""Every small checkpoint, with its tolerances and the faults that they must catch.

A tolerance is at least twice the worst noise that `python -m support.calibrate` measures.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from support import faults, gqa_checkpoints, v4_checkpoints
from support.agreement import Distance
from support.checkpoint import Checkpoint
from support.noise import Rounding
from support.patches import Change


@dataclass(frozen=True)
class Case:
    make: Callable[[], Checkpoint]
    tolerances: dict[Rounding, Distance]
    faults: tuple[Change, ...]  # must exceed even the widest tolerance
    fine_faults: tuple[Change, ...] = ()  # as small as the GPU's noise; must exceed the FP32 tolerance
    prompt_length: int = 400


def tolerances(
    *, fp32: tuple[float, float], int8: tuple[float, float] | None = None, gpu: tuple[float, float]
) -> dict[Rounding, Distance]:
    """Without MXFP4 weights, nothing is rounded to 8 bits."""
    return {Rounding.FP32: Distance(*fp32), Rounding.INT8: Distance(*(int8 or fp32)), Rounding.GPU: Distance(*gpu)}


DENSE = tolerances(fp32=(0.03, 0.09), gpu=(0.055, 0.21))
ROUTED = tolerances(fp32=(0.04, 0.3), gpu=(0.065, 0.45))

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
}
