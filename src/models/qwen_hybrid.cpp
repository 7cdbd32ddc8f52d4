#include "models/qwen_hybrid.h"

#include <nlohmann/json.hpp>

#include "layers/gated_delta_net.h"
#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/mtp.h"
#include "models/quantization.h"

namespace tandem {
namespace {

GatedDeltaNetSpec read_gated_delta_net(const Config& config) {
  constexpr int kMaxTaps = 16;
  require_integer(config, "linear_key_head_dim", kDeltaHeadDim);
  require_integer(config, "linear_value_head_dim", kDeltaHeadDim);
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

}  // namespace

DecoderSpec qwen_hybrid_decoder(const Config& config, ModelParts& parts, const QwenHybrid& kind) {
  // llama.cpp's converter adds the 1 to the norms, and reorders the value heads unless the projections are fused.
  const bool in_gguf = parts.weights.checkpoint().container() == Container::kGguf;
  if (!in_gguf) parts.weights.use_zero_centred_norms();
  GatedDeltaNetSpec linear = read_gated_delta_net(config);
  linear.fuses_projections = kind.fuses_projections;
  linear.tiles_heads = in_gguf && !kind.fuses_projections;
  linear.gates_by_silu = kind.gates_by_silu;
  require_flag(config, "attn_output_gate", true);
  GqaSpec full = read_gqa(config, QueryKeyNorm::kPerHead, 1e-6);
  full.gated = true;
  full.indexer = kind.indexer;
  const BlockBuilder full_attention = gqa_builder(config, parts, full, /*default_rotated_share=*/0.25);
  const std::vector<bool> is_linear =
      read_linear_layers(config, kind.indexer.heads > 0 ? "full_attention qwen_sparse_attention" : "full_attention");

  const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  DecoderSpec spec{.epsilon = full.epsilon};
  spec.mtp =
      in_gguf ? appended_mtp(config)
              : MtpSpec{"mtp.layers.0.", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"};
  spec.attention = [=, &parts](int layer, const std::string& prefix) -> std::unique_ptr<Block> {
    if (layer >= layers || !is_linear[layer]) return full_attention(layer, prefix);
    return std::make_unique<DeltaNet>(parts, declare_gated_delta_net(parts, prefix + "linear_attn.", linear));
  };
  spec.feed_forward = [&config, &parts, dense = kind.dense](int layer, const std::string& prefix) {
    if (dense || is_dense_qwen_layer(config, layer)) return dense_mlp(config, parts, prefix);
    MlpSpec shared = read_mlp(config, "shared_expert_intermediate_size", "shared_expert");
    shared.output_gate = prefix + "mlp.shared_expert_gate";
    return softmax_moe(config, parts, prefix + "mlp.gate", config.flag("norm_topk_prob", true),
                       {layer, prefix + "mlp.experts."}, "moe_intermediate_size",
                       Mlp(parts, prefix + "mlp.shared_expert.", shared));
  };
  return spec;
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
                                   {"linear_attn.in_proj_qkv_z", "attn_qkv_gate"},
                                   {"linear_attn.in_proj_b_a", "ssm_beta_alpha"},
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

}  // namespace tandem
