// Qwen3.5 to 3.8, dense and MoE, and Qwen3-Next before them. Three layers in four have Gated DeltaNet, and the fourth
// has grouped-query attention with an output gate. The experts are Qwen3-MoE's, beside a shared one with a gate.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "layers/gated_delta_net.h"
#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/family.h"
#include "models/quantization.h"

namespace tandem {
namespace {

enum class QwenHybrid : uint8_t { kDense, kMoe, kNext };

std::vector<bool> read_linear_layers(const Config& config) {
  const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  const int period = config.integer("full_attention_interval", 1, kMaxLayers, 4);
  const std::vector<std::string> types = config.texts("layer_types");
  const auto is_known = [](const std::string& type) { return is_among(type, "linear_attention full_attention"); };
  if (!types.empty() && (std::ssize(types) < layers || !std::ranges::all_of(types, is_known))) {
    config.refuse("layer_types",
                  "must say linear_attention or full_attention for every layer; use the model's own config");
  }
  std::vector<bool> linear(layers);
  for (int layer = 0; layer < layers; ++layer)
    linear[layer] = types.empty() ? (layer + 1) % period != 0 : types[layer] == "linear_attention";
  return linear;
}

GatedDeltaNetSpec read_gated_delta_net(const Config& config) {
  constexpr int kMaxTaps = 16;
  require_integer(config, "linear_key_head_dim", kDeltaHeadDim);
  require_integer(config, "linear_value_head_dim", kDeltaHeadDim);
  if (!is_among(config.text("output_gate_type", "silu"), "silu swish"))
    config.refuse("output_gate_type", "must be silu or swish; choose another model");
  const GatedDeltaNetSpec spec{.hidden = read_hidden(config),
                               .key_heads = config.integer("linear_num_key_heads", 1, kMaxHeads),
                               .value_heads = read_multiple(config, "linear_num_value_heads", kPanelRows, kMaxHeads),
                               .taps = config.integer("linear_conv_kernel_dim", 2, kMaxTaps, 4),
                               .epsilon = read_positive(config, "rms_norm_eps", 1e-6),
                               .storage = read_storage(config, "linear_attn")};
  if (spec.value_heads % spec.key_heads != 0)
    config.refuse("linear_num_key_heads", "must divide linear_num_value_heads");
  return spec;
}

template <QwenHybrid Kind>
std::unique_ptr<Model> build_qwen_hybrid(const Config& config, ModelParts& parts) {
  // llama.cpp's converter adds the 1 to the norms, and reorders Qwen3.5's value heads.
  const bool in_gguf = parts.weights.checkpoint().container() == Container::kGguf;
  if (!in_gguf) parts.weights.use_zero_centred_norms();
  GatedDeltaNetSpec linear = read_gated_delta_net(config);
  linear.fuses_projections = Kind == QwenHybrid::kNext;
  linear.tiles_heads = in_gguf && Kind != QwenHybrid::kNext;
  require_flag(config, "attn_output_gate", true);
  GqaSpec full = read_gqa(config, QueryKeyNorm::kPerHead, 1e-6);
  full.gated = true;
  const BlockBuilder full_attention = gqa_builder(config, parts, full, /*default_rotated_share=*/0.25);
  const std::vector<bool> is_linear = read_linear_layers(config);
  if (Kind == QwenHybrid::kMoe) require_flag(config, "norm_topk_prob", true);

  DecoderSpec spec{.epsilon = full.epsilon};
  spec.attention = [&](int layer, const std::string& prefix) -> std::unique_ptr<Block> {
    if (!is_linear[layer]) return full_attention(layer, prefix);
    return std::make_unique<GatedDeltaNet>(parts, prefix + "linear_attn.", linear);
  };
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    if (Kind == QwenHybrid::kDense || is_dense_qwen_layer(config, layer)) return dense_mlp(config, parts, prefix);
    MlpSpec shared = read_mlp(config, "shared_expert_intermediate_size", "shared_expert");
    shared.output_gate = prefix + "mlp.shared_expert_gate";
    return softmax_moe(config, parts, prefix + "mlp.gate", config.flag("norm_topk_prob", true),
                       {layer, prefix + "mlp.experts."}, "moe_intermediate_size",
                       Mlp(parts, prefix + "mlp.shared_expert.", shared));
  };
  return build_decoder(config, parts, spec);
}

void complete_qwen_hybrid_config(const Gguf& /*file*/, const Config& own, nlohmann::json& config) {
  config["linear_value_head_dim"] = own.number("ssm.inner_size") / own.integer("ssm.time_step_rank", 1, kMaxHeads);
  for (const bool linear : own.flags("attention.recurrent_layers"))
    config["layer_types"].push_back(linear ? "linear_attention" : "full_attention");
}

Family qwen_hybrid_family(Family family, std::string_view in_gguf) {
  family.gguf = {.architecture = in_gguf,
                 .keys = {{"full_attention_interval", "full_attention_interval"},
                          {"linear_conv_kernel_dim", "ssm.conv_kernel"},
                          {"linear_key_head_dim", "ssm.state_size"},
                          {"linear_num_key_heads", "ssm.group_count"},
                          {"linear_num_value_heads", "ssm.time_step_rank"},
                          {"shared_expert_intermediate_size", "expert_shared_feed_forward_length"}},
                 .defaults = R"({"norm_topk_prob": true})",
                 .complete_config = complete_qwen_hybrid_config,
                 .layer_tensors = {{"post_attention_layernorm", "post_attention_norm"},
                                   {"linear_attn.in_proj_qkv", "attn_qkv"},
                                   {"linear_attn.in_proj_z", "attn_gate"},
                                   {"linear_attn.in_proj_qkvz", "ssm_in"},
                                   {"linear_attn.in_proj_a", "ssm_alpha"},
                                   {"linear_attn.in_proj_b", "ssm_beta"},
                                   {"linear_attn.in_proj_ba", "ssm_ba"},
                                   {"linear_attn.conv1d", "ssm_conv1d"},
                                   {"linear_attn.A_log", "ssm_a"},
                                   {"linear_attn.dt_bias", "ssm_dt.bias"},
                                   {"linear_attn.norm", "ssm_norm"},
                                   {"linear_attn.out_proj", "ssm_out"},
                                   {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                                   {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                                   {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
                                   {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"}}};
  family.skipped = {.draft_prefixes = {"mtp.", "model.mtp."}, .vision_prefixes = {"model.visual.", "visual."}};
  // config.json names only the second.
  family.chat = {.end_of_turn = {"<|im_end|>", "<|endoftext|>"}};
  return family;
}

}  // namespace

Family qwen3_5_family() {
  return qwen_hybrid_family({.architecture = "Qwen3_5ForConditionalGeneration",
                             .other_architecture = "Qwen3_5ForCausalLM",
                             .model_type = "qwen3_5",
                             .build = build_qwen_hybrid<QwenHybrid::kDense>},
                            "qwen35");
}

Family qwen3_5_moe_family() {
  return qwen_hybrid_family({.architecture = "Qwen3_5MoeForConditionalGeneration",
                             .other_architecture = "Qwen3_5MoeForCausalLM",
                             .model_type = "qwen3_5_moe",
                             .build = build_qwen_hybrid<QwenHybrid::kMoe>},
                            "qwen35moe");
}

Family qwen3_next_family() {
  return qwen_hybrid_family({.architecture = "Qwen3NextForCausalLM",
                             .model_type = "qwen3_next",
                             .build = build_qwen_hybrid<QwenHybrid::kNext>},
                            "qwen3next");
}

}  // namespace tandem
