// Qwen3.5 to 3.8, dense and MoE, and Qwen3-Next before them.

#include "base/strings.h"
#include "models/config_checks.h"
#include "models/qwen_hybrid.h"

namespace tandem {
namespace {

enum class Qwen35Kind : uint8_t { kDense, kMoe, kNext };

template <Qwen35Kind Kind>
std::unique_ptr<Model> build_qwen3_5(const Config& config, ModelParts& parts) {
  if (!is_among(config.text("output_gate_type", "silu"), "silu swish"))
    config.refuse("output_gate_type", "must be silu or swish; choose another model");
  if (Kind == Qwen35Kind::kMoe) require_flag(config, "norm_topk_prob", true);
  const QwenHybrid kind{.dense = Kind == Qwen35Kind::kDense, .fuses_projections = Kind == Qwen35Kind::kNext};
  return build_decoder(config, parts, qwen_hybrid_decoder(config, parts, kind));
}

}  // namespace

Family qwen3_5_family() {
  return qwen_hybrid_family({.architecture = "Qwen3_5ForConditionalGeneration",
                             .other_architecture = "Qwen3_5ForCausalLM",
                             .model_type = "qwen3_5",
                             .build = build_qwen3_5<Qwen35Kind::kDense>},
                            "qwen35");
}

Family qwen3_5_moe_family() {
  return qwen_hybrid_family({.architecture = "Qwen3_5MoeForConditionalGeneration",
                             .other_architecture = "Qwen3_5MoeForCausalLM",
                             .model_type = "qwen3_5_moe",
                             .build = build_qwen3_5<Qwen35Kind::kMoe>},
                            "qwen35moe");
}

Family qwen3_next_family() {
  return qwen_hybrid_family(
      {.architecture = "Qwen3NextForCausalLM", .model_type = "qwen3_next", .build = build_qwen3_5<Qwen35Kind::kNext>},
      "qwen3next");
}

}  // namespace tandem
