// Turns a GGUF's metadata back into the published configs.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "base/error.h"
#include "checkpoint/gguf/description.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/layer_names.h"

namespace tandem {
namespace {

using Json = nlohmann::json;

constexpr GgufName kUsualKeys[] = {
    {"max_position_embeddings", "context_length"},
    {"hidden_size", "embedding_length"},
    {"intermediate_size", "feed_forward_length"},
    {"num_attention_heads", "attention.head_count"},
    {"num_key_value_heads", "attention.head_count_kv"},
    {"head_dim", "attention.key_length"},
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon"},
    {"rope_theta", "rope.freq_base"},
    {"rotary_dim", "rope.dimension_count"},
    {"first_k_dense_replace", "leading_dense_block_count"},
    {"n_routed_experts", "expert_count"},
    {"num_local_experts", "expert_count"},
    {"num_experts_per_tok", "expert_used_count"},
    {"n_shared_experts", "expert_shared_count"},
    {"moe_intermediate_size", "expert_feed_forward_length"},
    {"n_group", "expert_group_count"},
    {"topk_group", "expert_group_used_count"},
    {"routed_scaling_factor", "expert_weights_scale"},
    {"num_nextn_predict_layers", "nextn_predict_layers"},
};

// Each changes the maths unless it is 0, so it is refused in a family whose description does not list it.
constexpr const char* kKeysOfSomeFamilies[] = {"attention.clamp_kqv",
                                               "attention.max_alibi_bias",
                                               "attention.scale",
                                               "attention.sliding_window",
                                               "attention.temperature_scale",
                                               "attn_logit_softcapping",
                                               "final_logit_softcapping",
                                               "embedding_scale",
                                               "logit_scale",
                                               "residual_scale"};

void copy_numbers(const Config& metadata, std::span<const GgufName> names, Json& target) {
  for (const auto& [published, key] : names) {
    if (metadata.has(key) && !published.empty()) target[published] = metadata.number(key);
  }
}

// Converters disagree on whether block_count includes the draft layers that nextn_predict_layers announces, and many
// leave those layers out. The tensors settle it, within what the two counts allow, so that a file which lacks a layer,
// or has one too many, is still refused.
int count_main_layers(const Gguf& file, const Config& own) {
  const int blocks = own.integer("block_count", 1, UINT16_MAX);
  const int announced_drafts = own.integer("nextn_predict_layers", 0, blocks - 1, 0);
  int last = -1;
  int first_draft = blocks;
  for (const std::string& name : file.names()) {
    const int layer = layer_of_tensor(name);
    last = std::max(last, layer);
    if (layer >= 0 && name.find(kGgufDraftMarker) != std::string::npos) first_draft = std::min(first_draft, layer);
  }
  if (first_draft < blocks) return std::max(first_draft, blocks - std::max(announced_drafts, 1));
  return std::clamp(last, blocks - announced_drafts - 1, blocks - 1) + 1;
}

std::vector<float> read_frequency_divisors(const Gguf& file, const TensorInfo& tensor) {
  constexpr int64_t kMaxPairs = 1024;
  if (tensor.dtype != "F32" || tensor.shape.size() != 1 || tensor.shape[0] > kMaxPairs) {
    fail("{}: tensor {} must hold an F32 value for each rotated pair; convert the model again", tensor.file,
         tensor.name);
  }
  std::vector<float> divisors(tensor.shape[0]);
  file.read(tensor, 0, std::as_writable_bytes(std::span(divisors)));
  return divisors;
}

Json rope_scaling_of(const Gguf& file, const Config& rope) {
  // dimension_sections gives images several axes. A text token has the same position on all of them.
  // freq_base_swa matters only to a family with a sliding window, which checks it.
  rope.require_known_keys(
      "dimension_count dimension_sections freq_base freq_base_swa scale_linear scaling.type scaling.factor "
      "scaling.finetuned "
      "scaling.original_context_length scaling.attn_factor scaling.yarn_attn_factor scaling.yarn_beta_fast "
      "scaling.yarn_beta_slow scaling.yarn_ext_factor scaling.yarn_log_multiplier");
  if (const double gain = rope.number("scaling.attn_factor", 1); gain != 0 && gain != 1)
    rope.refuse("scaling.attn_factor", "is not supported; choose another model");

  constexpr GgufName kScalingKeys[] = {
      {"factor", "scale_linear"},
      {"factor", "scaling.factor"},
      {"original_max_position_embeddings", "scaling.original_context_length"},
      {"attention_factor", "scaling.yarn_attn_factor"},
      {"beta_fast", "scaling.yarn_beta_fast"},
      {"beta_slow", "scaling.yarn_beta_slow"},
      {"extrapolation_factor", "scaling.yarn_ext_factor"},
  };
  Json scaling = Json::object();
  copy_numbers(rope, kScalingKeys, scaling);
  if (rope.has("scaling.yarn_log_multiplier"))
    scaling["mscale"] = scaling["mscale_all_dim"] = 10 * rope.number("scaling.yarn_log_multiplier");

  // A factor without a type is linear, as in llama.cpp, unless YaRN's own keys are there.
  const char* implied = rope.under("scaling.yarn_").keys().empty() ? "linear" : "yarn";
  const std::string type = rope.text("scaling.type", scaling.value("factor", 0.0) == 0 ? "none" : implied);
  if (type == "none") {
    scaling = Json::object();
  } else {
    scaling["rope_type"] = type;
  }
  if (const TensorInfo* tensor = file.stored(kGgufRopeTensor))
    scaling["frequency_divisors"] = read_frequency_divisors(file, *tensor);
  return scaling;
}

}  // namespace

Config config_of_gguf(const Gguf& file, const GgufDescription& description) {
  const Config own = file.metadata().under(fmt::format("{}.", description.architecture));
  const auto is_described = [&](std::string_view key) {
    return std::ranges::count(description.keys, key, &GgufName::gguf) > 0;
  };
  for (const char* key : kKeysOfSomeFamilies) {
    if (!is_described(key) && own.number(key, 0) != 0) own.refuse(key, "is not supported; choose another model");
  }
  if (!own.flag("attention.causal", true))
    own.refuse("attention.causal", "is false; choose a model that generates text");
  // A later version would lay out the blocks of the same types differently.
  if (file.metadata().number("general.quantization_version", 2) > 2)
    file.metadata().refuse("general.quantization_version", "is above 2, which is not supported; use another release");
  const TensorInfo* embedding = file.stored("token_embd.weight");
  if (embedding == nullptr) fail("{} has no tensor token_embd.weight; pass a whole model", file.location());

  Json config{{"num_hidden_layers", count_main_layers(file, own)},
              {"vocab_size", embedding->shape.front()},
              {"tie_word_embeddings", !file.contains("output.weight")},
              {"attention_bias", file.contains("blk.0.attn_q.bias") || file.contains("blk.0.attn_qkv.bias")},
              {"use_qk_norm", file.contains("blk.0.attn_q_norm.weight")},
              {"norm_topk_prob", false},
              {"routed_scaling_factor", 1},
              {"rope_scaling", rope_scaling_of(file, own.under("rope."))}};
  config.update(Json::parse(description.defaults));
  for (const GgufName& usual : kUsualKeys) {
    if (!is_described(usual.gguf)) copy_numbers(own, {&usual, 1}, config);
  }
  copy_numbers(own, description.keys, config);
  config["norm_topk_prob"] = own.flag("expert_weights_norm", config["norm_topk_prob"]);
  constexpr const char* kScores[] = {nullptr, "softmax", "sigmoid", "softmax_of_picks", "sqrtsoftplus"};
  if (const char* score = kScores[own.integer("expert_gating_func", 0, std::size(kScores) - 1, 0)])
    config["scoring_func"] = score;
  if (description.complete_config != nullptr) description.complete_config(file, own, config);
  return Config::of(std::move(config), file.location());
}

Config Gguf::generation_config() const {
  constexpr GgufName kSampling[] = {{"temperature", "temp"},
                                    {"top_k", "top_k"},
                                    {"top_p", "top_p"},
                                    {"min_p", "min_p"},
                                    {"repetition_penalty", "penalty_repeat"}};
  Json config{{"eos_token_id", Json::array()}};
  copy_numbers(metadata().under("general.sampling."), kSampling, config);
  for (const char* end : {"eos", "eot", "eom"}) {
    for (const int id : metadata().integers(fmt::format("tokenizer.ggml.{}_token_id", end))) {
      config["eos_token_id"].push_back(id);
    }
  }
  return Config::of(std::move(config), location());
}

}  // namespace tandem
