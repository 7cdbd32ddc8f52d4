// Qwen3-MoE: grouped-query attention with a norm on each query and key head, and softmax routing.

#include "models/blocks.h"
#include "models/family.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_qwen3_moe(const Config& config, ModelParts& parts) {
  DecoderSpec spec = with_gqa(config, parts, read_gqa(config, QueryKeyNorm::kPerHead, 1e-6));
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    if (is_dense_qwen_layer(config, layer)) return dense_mlp(config, parts, prefix);
    return softmax_moe(config, parts, prefix + "mlp.gate", config.flag("norm_topk_prob", false),
                       {layer, prefix + "mlp.experts."}, "moe_intermediate_size");
  };
  return build_decoder(config, parts, spec);
}

}  // namespace

Family qwen3_moe_family() {
  return {.architecture = "Qwen3MoeForCausalLM",
          .model_type = "qwen3_moe",
          .build = build_qwen3_moe,
          .gguf = {.architecture = "qwen3moe", .defaults = R"({"norm_topk_prob": true})"}};
}

}  // namespace tandem
