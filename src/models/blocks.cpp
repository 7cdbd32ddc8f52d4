#include "models/blocks.h"

#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "base/strings.h"
#include "models/config_checks.h"
#include "models/quantization.h"
#include "models/rope_config.h"

namespace tandem {

GqaSpec read_gqa(const Config& config, QueryKeyNorm norm, double default_epsilon) {
  require_flag(config, "use_sliding_window", false);
  if (config.has("clip_qkv")) config.refuse("clip_qkv", "is not supported; choose another model");
  GqaSpec spec{.hidden = read_hidden(config), .norm = norm};
  spec.kv_heads =
      config.integer(config.has("num_key_value_heads") ? "num_key_value_heads" : "num_attention_heads", 1, kMaxHeads);
  spec.heads = read_multiple(config, "num_attention_heads", spec.kv_heads, kMaxHeads);
  spec.head_dim = read_multiple(config, "head_dim", 16, kMaxHeadDim, spec.hidden / spec.heads);
  spec.epsilon = read_positive(config, "rms_norm_eps", default_epsilon);
  spec.scale = 1 / std::sqrt(static_cast<float>(spec.head_dim));
  spec.storage = read_storage(config, "self_attn");
  return spec;
}

BlockBuilder gqa_builder(const Config& config, ModelParts& parts, const GqaSpec& attention,
                         double default_rotated_share) {
  if (!attention.biases) require_flag(config, "attention_bias", false);
  const int rotated =
      read_rotated_dimensions(config, rope_section(config), "rotary_dim", attention.head_dim, default_rotated_share);
  const Rotation rotation = read_rotation(config, parts.weights, rotated, config.flag("rope_adjacent_pairs", false));
  return [&parts, attention, rotation](int /*layer*/, const std::string& prefix) {
    return std::make_unique<Gqa>(parts, prefix + "self_attn.", attention, rotation);
  };
}

DecoderSpec with_gqa(const Config& config, ModelParts& parts, const GqaSpec& attention, double default_rotated_share) {
  for (const std::string& type : config.texts("layer_types")) {
    if (type != "full_attention") config.refuse("layer_types", "may hold only full_attention; choose another model");
  }
  return {.epsilon = attention.epsilon, .attention = gqa_builder(config, parts, attention, default_rotated_share)};
}

std::vector<bool> read_linear_layers(const Config& config, std::string_view other_types) {
  const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  const int period = config.integer("full_attention_interval", 1, kMaxLayers, 4);
  const std::vector<std::string> types = config.texts("layer_types");
  const auto is_known = [&](const std::string& type) {
    return type == "linear_attention" || is_among(type, other_types);
  };
  if (!types.empty() && (std::ssize(types) < layers || !std::ranges::all_of(types, is_known))) {
    config.refuse("layer_types",
                  fmt::format("must say linear_attention or {} for every layer; use the model's own config",
                              other_types.substr(0, other_types.find(' '))));
  }
  std::vector<bool> linear(layers);
  for (int layer = 0; layer < layers; ++layer)
    linear[layer] = types.empty() ? (layer + 1) % period != 0 : types[layer] == "linear_attention";
  return linear;
}

HyperConnectionSpec read_hyper_connections(const Config& config) {
  require_integer(config, "hc_mult", kResiduals);
  return {read_hidden(config), config.integer("hc_sinkhorn_iters", 1, 1000), read_positive(config, "hc_eps"),
          read_positive(config, "rms_norm_eps")};
}

void describe_hyper_connections(GgufDescription& gguf) {
  gguf.keys.insert(gguf.keys.end(), {{"hc_mult", "hyper_connection.count"},
                                     {"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"},
                                     {"hc_eps", "hyper_connection.epsilon"}});
  gguf.layer_tensors.insert(gguf.layer_tensors.end(), {{"hc_attn_fn", "hc_attn_fn.weight"},
                                                       {"hc_attn_base", "hc_attn_base.weight"},
                                                       {"hc_attn_scale", "hc_attn_scale.weight"},
                                                       {"hc_ffn_fn", "hc_ffn_fn.weight"},
                                                       {"hc_ffn_base", "hc_ffn_base.weight"},
                                                       {"hc_ffn_scale", "hc_ffn_scale.weight"}});
}

MlpSpec read_mlp(const Config& config, std::string_view width_key, std::string_view module) {
  require_flag(config, "mlp_bias", false);
  return {.hidden = read_hidden(config),
          .width = read_multiple(config, width_key, kColumnMultiple, kMaxWidth),
          .storage = read_storage(config, module)};
}

std::unique_ptr<Block> dense_mlp(const Config& config, ModelParts& parts, const std::string& layer_prefix,
                                 float swiglu_limit) {
  // Beside experts, quantisers treat a dense MLP as they treat the shared ones.
  const char* module = config.has("num_experts_per_tok") ? "shared_expert" : "mlp";
  MlpSpec spec = read_mlp(config, "intermediate_size", module);
  spec.swiglu_limit = swiglu_limit;
  return std::make_unique<Mlp>(parts, layer_prefix + "mlp.", spec);
}

std::unique_ptr<Block> softmax_moe(const Config& config, ModelParts& parts, std::string router, bool normalize,
                                   const ExpertNames& names, std::string_view width_key, std::optional<Mlp> shared) {
  // transformers writes either key, depending on its version.
  const int experts =
      config.integer(config.has("num_local_experts") ? "num_local_experts" : "num_experts", 1, kMaxExperts);
  const int picks = config.integer("num_experts_per_tok", 1, std::min(kMaxPicks, experts));
  RouterSpec spec{std::move(router), {.score = RouterScore::kSoftmax, .picks = picks, .normalize = normalize}};
  return std::make_unique<Moe>(parts, std::move(spec),
                               find_experts(parts, names, experts, read_mlp(config, width_key, {})), std::move(shared));
}

bool is_dense_qwen_layer(const Config& config, int layer) {
  return std::ranges::count(config.integers("mlp_only_layers"), layer) > 0 ||
         (layer + 1) % config.integer("decoder_sparse_step", 1, INT_MAX, 1) != 0;
}

RouterSpec biased_router(const Config& config, ModelParts& parts, std::string module, const std::string& bias,
                         int experts) {
  require_text(config, "scoring_func", "sigmoid");
  require_text(config, "topk_method", "noaux_tc");
  Router rule{.score = RouterScore::kSigmoid,
              .normalize = true,
              .scale = read_positive(config, "routed_scaling_factor", 1),
              .groups = config.integer("n_group", 1, std::max(1, experts / 2), 1)};
  if (experts % rule.groups != 0) config.refuse("n_group", "must divide the number of experts");
  rule.kept_groups = config.integer("topk_group", 1, rule.groups, rule.groups);
  rule.picks = config.integer("num_experts_per_tok", 1, std::min(kMaxPicks, experts / rule.groups * rule.kept_groups));
  return {std::move(module), rule, parts.weights.floats({bias, "F32", {experts}, TensorSpec::Fill::kCentred, 0.001F})};
}

std::unique_ptr<Block> deepseek_moe(const Config& config, ModelParts& parts, int layer, const std::string& layer_prefix,
                                    float swiglu_limit) {
  require_integer(config, "moe_layer_freq", 1);
  const std::string prefix = layer_prefix + "mlp.";
  const int experts = config.integer("n_routed_experts", 1, kMaxExperts);
  RouterSpec router = biased_router(config, parts, prefix + "gate", prefix + "gate.e_score_correction_bias", experts);
  router.rule.normalize = config.flag("norm_topk_prob", true);
  MlpSpec shared = read_mlp(config, "moe_intermediate_size", "shared_expert");
  shared.width *= config.integer("n_shared_experts", 1, kMaxWidth / shared.width, 1);
  MlpSpec routed = read_mlp(config, "moe_intermediate_size", {});
  routed.swiglu_limit = shared.swiglu_limit = swiglu_limit;
  return std::make_unique<Moe>(parts, std::move(router),
                               find_experts(parts, {layer, prefix + "experts."}, experts, routed),
                               Mlp(parts, prefix + "shared_experts.", shared));
}

std::unique_ptr<Block> deepseek_feed_forward(const Config& config, ModelParts& parts, int layer,
                                             const std::string& layer_prefix) {
  if (layer < config.integer("first_k_dense_replace", 0, INT_MAX)) return dense_mlp(config, parts, layer_prefix);
  return deepseek_moe(config, parts, layer, layer_prefix);
}

}  // namespace tandem
