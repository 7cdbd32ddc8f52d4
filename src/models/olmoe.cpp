// OLMoE: grouped-query attention with a norm across all query heads and across all key heads, and softmax routing.

#include "models/blocks.h"
#include "models/family.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_olmoe(const Config& config, ModelParts& parts) {
  DecoderSpec spec = with_gqa(config, parts, read_gqa(config, QueryKeyNorm::kAcrossHeads, 1e-5));
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    return softmax_moe(config, parts, prefix + "mlp.gate", config.flag("norm_topk_prob", false),
                       {layer, prefix + "mlp.experts."}, "intermediate_size");
  };
  return build_decoder(config, parts, spec);
}

}  // namespace

Family olmoe_family() {
  return {.architecture = "OlmoeForCausalLM",
          .model_type = "olmoe",
          .build = build_olmoe,
          .gguf = {.architecture = "olmoe"}};
}

}  // namespace tandem
