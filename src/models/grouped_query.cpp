// Llama, and the mixtures of experts that keep its shape: Qwen3-MoE, OLMoE and Granite-MoE.

#include <algorithm>
#include <climits>

#include "layers/expert_sources.h"
#include "models/blocks.h"
#include "models/config_checks.h"

namespace tandem {
namespace {

Moe softmax_moe(const Config& config, ModelParts& parts, std::string router, bool normalize, const ExpertNames& names,
                std::string_view width_key) {
  // transformers writes either key, depending on its version.
  const int experts =
      config.integer(config.has("num_local_experts") ? "num_local_experts" : "num_experts", 1, kMaxExperts);
  const int picks = config.integer("num_experts_per_tok", 1, std::min(kMaxPicks, experts));
  return {parts,
          {std::move(router), {.score = RouterScore::kSoftmax, .picks = picks, .normalize = normalize}},
          find_experts(parts, names, experts, read_mlp(config, width_key, {}))};
}

Moe routed_mlp(const Config& config, ModelParts& parts, int layer, const std::string& prefix,
               std::string_view width_key) {
  return softmax_moe(config, parts, prefix + "mlp.gate", config.flag("norm_topk_prob", false),
                     {layer, prefix + "mlp.experts."}, width_key);
}

}  // namespace

std::unique_ptr<Model> build_llama(const Config& config, ModelParts& parts) {
  DecoderSpec spec = with_grouped_attention(config, parts, read_grouped_attention(config, QueryKeyNorm::kNone, 1e-6));
  spec.feed_forward = [&](int /*layer*/, const std::string& prefix) { return dense_mlp(config, parts, prefix); };
  return build_decoder(config, parts, spec);
}

std::unique_ptr<Model> build_qwen3_moe(const Config& config, ModelParts& parts) {
  const std::vector<int> dense_layers = config.integers("mlp_only_layers");
  const int period = config.integer("decoder_sparse_step", 1, INT_MAX, 1);
  DecoderSpec spec =
      with_grouped_attention(config, parts, read_grouped_attention(config, QueryKeyNorm::kPerHead, 1e-6));
  spec.feed_forward = [&](int layer, const std::string& prefix) -> FeedForward {
    if (std::ranges::count(dense_layers, layer) > 0 || (layer + 1) % period != 0)
      return dense_mlp(config, parts, prefix);
    return routed_mlp(config, parts, layer, prefix, "moe_intermediate_size");
  };
  return build_decoder(config, parts, spec);
}

std::unique_ptr<Model> build_olmoe(const Config& config, ModelParts& parts) {
  DecoderSpec spec =
      with_grouped_attention(config, parts, read_grouped_attention(config, QueryKeyNorm::kAcrossHeads, 1e-5));
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    return routed_mlp(config, parts, layer, prefix, "intermediate_size");
  };
  return build_decoder(config, parts, spec);
}

std::unique_ptr<Model> build_granite_moe(const Config& config, ModelParts& parts) {
  GroupedAttentionSpec attention = read_grouped_attention(config, QueryKeyNorm::kNone, 1e-6);
  attention.scale = read_positive(config, "attention_multiplier", 1);
  DecoderSpec spec = with_grouped_attention(config, parts, attention);
  spec.embedding_factor = read_positive(config, "embedding_multiplier", 1);
  spec.residual_factor = read_positive(config, "residual_multiplier", 1);
  spec.logit_factor = 1 / read_positive(config, "logits_scaling", 1);
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    const std::string moe = prefix + "block_sparse_moe.";
    return softmax_moe(config, parts, moe + "router.layer", true, {layer, moe, "input_linear", "output_linear"},
                       "intermediate_size");
  };
  return build_decoder(config, parts, spec);
}

}  // namespace tandem
