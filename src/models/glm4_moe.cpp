// GLM-4.5 and GLM-4.5-Air: grouped-query attention with biases, and DeepSeek-V3's experts.

#include "models/blocks.h"
#include "models/family.h"
#include "models/mtp.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_glm4_moe(const Config& config, ModelParts& parts) {
  const QueryKeyNorm norm = config.flag("use_qk_norm", false) ? QueryKeyNorm::kPerHead : QueryKeyNorm::kNone;
  GqaSpec attention = read_gqa(config, norm, 1e-5);
  attention.biases = config.flag("attention_bias", false);
  DecoderSpec spec = with_gqa(config, parts, attention, /*default_rotated_share=*/0.5);
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    return deepseek_feed_forward(config, parts, layer, prefix);
  };
  spec.mtp = appended_mtp(config);
  return build_decoder(config, parts, spec);
}

}  // namespace

Family glm4_moe_family() {
  return {.architecture = "Glm4MoeForCausalLM",
          .model_type = "glm4_moe",
          .build = build_glm4_moe,
          .gguf = {.architecture = "glm4moe", .layer_tensors = {{"post_attention_layernorm", "post_attention_norm"}}},
          .skipped = {.draft_markers = {".enorm.", ".eh_proj."}},
          // A turn has no closing token. It ends where the next one opens.
          .chat = {.end_of_turn = {"<|endoftext|>", "<|user|>", "<|observation|>"}}};
}

}  // namespace tandem
