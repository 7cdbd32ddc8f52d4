// MiniMax-M2, M2.1, M2.5 and M2.7: grouped-query attention with a norm across heads, and a biased sigmoid router.
// Their configs announce draft layers that the checkpoints do not have.

#include <algorithm>

#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/family.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_minimax_m2(const Config& config, ModelParts& parts) {
  require_flag(config, "use_qk_norm", true);
  require_text(config, "qk_norm_type", "per_layer");
  require_flag(config, "use_routing_bias", true);
  require_integer(config, "shared_intermediate_size", 0);
  if (config.has("sliding_window")) config.refuse("sliding_window", "is not supported; choose another model");
  if (const std::vector<int> kinds = config.integers("attn_type_list");
      std::ranges::count(kinds, 1) != std::ssize(kinds)) {
    config.refuse("attn_type_list", "names linear attention, which is not supported; choose another model");
  }
  const int experts = config.integer("num_local_experts", 1, kMaxExperts);
  MlpSpec expert = read_mlp(config, "intermediate_size", {});
  expert.gate = "w1";
  expert.up = "w3";
  expert.down = "w2";

  DecoderSpec spec = with_gqa(config, parts, read_gqa(config, QueryKeyNorm::kAcrossHeads, 1e-6));
  spec.feed_forward = [&](int layer, const std::string& layer_prefix) {
    const std::string prefix = layer_prefix + "block_sparse_moe.";
    RouterSpec router = biased_router(config, parts, prefix + "gate", prefix + "e_score_correction_bias", experts);
    router.storage.format = Format::kF32;
    return std::make_unique<Moe>(parts, std::move(router),
                                 find_experts(parts, {layer, prefix + "experts."}, experts, expert));
  };
  return build_decoder(config, parts, spec);
}

}  // namespace

Family minimax_m2_family() {
  return {.architecture = "MiniMaxM2ForCausalLM",
          .model_type = "minimax_m2",
          .build = build_minimax_m2,
          .gguf = {.architecture = "minimax-m2",
                   .keys = {{"intermediate_size", "expert_feed_forward_length"}},
                   .layer_tensors = {{"block_sparse_moe.gate", "ffn_gate_inp"},
                                     {"block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias"}}},
          .chat = {.end_of_turn = {"[e~["}}};
}

}  // namespace tandem
