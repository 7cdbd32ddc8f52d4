// Llama, and models of its shape such as SmolLM2: grouped-query attention and a dense MLP.

#include "models/blocks.h"
#include "models/family.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_llama(const Config& config, ModelParts& parts) {
  DecoderSpec spec = with_gqa(config, parts, read_gqa(config, QueryKeyNorm::kNone, 1e-6));
  spec.feed_forward = [&](int /*layer*/, const std::string& prefix) { return dense_mlp(config, parts, prefix); };
  return build_decoder(config, parts, spec);
}

}  // namespace

Family llama_family() {
  return {.architecture = "LlamaForCausalLM",
          .model_type = "llama",
          .build = build_llama,
          // The converter reorders the query and key rows, so that RoPE's pairs are neighbours.
          .gguf = {.architecture = "llama", .defaults = R"({"rope_adjacent_pairs": true})"}};
}

}  // namespace tandem
