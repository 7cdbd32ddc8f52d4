// Dense Qwen3: grouped-query attention with a norm on each query and key head, and a dense MLP.

#include "models/blocks.h"
#include "models/family.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_qwen3(const Config& config, ModelParts& parts) {
  DecoderSpec spec = with_gqa(config, parts, read_gqa(config, QueryKeyNorm::kPerHead, 1e-6));
  spec.feed_forward = [&](int /*layer*/, const std::string& prefix) { return dense_mlp(config, parts, prefix); };
  return build_decoder(config, parts, spec);
}

}  // namespace

Family qwen3_family() {
  return {.architecture = "Qwen3ForCausalLM",
          .model_type = "qwen3",
          .build = build_qwen3,
          .gguf = {.architecture = "qwen3"},
          // generation_config.json names both, and a GGUF keeps only one.
          .chat = {.end_of_turn = {"<|im_end|>", "<|endoftext|>"}}};
}

}  // namespace tandem
