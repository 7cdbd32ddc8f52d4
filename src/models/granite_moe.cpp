// Granite-MoE: Llama's attention and softmax routing, with constant factors on the embedding, the attention scores,
// each block's output and the logits.

#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/family.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_granite_moe(const Config& config, ModelParts& parts) {
  GqaSpec attention = read_gqa(config, QueryKeyNorm::kNone, 1e-6);
  attention.scale = read_positive(config, "attention_multiplier", 1);
  DecoderSpec spec = with_gqa(config, parts, attention);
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

}  // namespace

Family granite_moe_family() {
  return {.architecture = "GraniteMoeForCausalLM",
          .model_type = "granitemoe",
          .build = build_granite_moe,
          .gguf = {.architecture = "granitemoe",
                   .keys = {{"attention_multiplier", "attention.scale"},
                            {"embedding_multiplier", "embedding_scale"},
                            {"residual_multiplier", "residual_scale"},
                            {"logits_scaling", "logit_scale"}},
                   // The converter reorders the query and key rows, so that RoPE's pairs are neighbours.
                   .defaults = R"({"rope_adjacent_pairs": true})",
                   .layer_tensors = {{"block_sparse_moe.router.layer", "ffn_gate_inp"}}},
          // Its checkpoints recommend no sampling. These are Tandem's own values.
          .chat = {.sampling = R"({"temperature": 0.7, "top_p": 0.8, "top_k": 20})"}};
}

}  // namespace tandem
