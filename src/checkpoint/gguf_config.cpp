// Turns a GGUF's metadata back into the published configs, so that a family reads only those.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/gguf.h"

namespace tandem {
namespace {

using Json = nlohmann::json;

struct Architecture {
  std::string_view gguf;
  const char* published;
  const char* model_type;
};

constexpr Architecture kArchitectures[] = {
    {"deepseek2", "DeepseekV3ForCausalLM", "deepseek_v3"}, {"deepseek32", "DeepseekV32ForCausalLM", "deepseek_v32"},
    {"deepseek4", "DeepseekV4ForCausalLM", "deepseek_v4"}, {"glm4moe", "Glm4MoeForCausalLM", "glm4_moe"},
    {"granitemoe", "GraniteMoeForCausalLM", "granitemoe"}, {"llama", "LlamaForCausalLM", "llama"},
    {"minimax-m2", "MiniMaxM2ForCausalLM", "minimax_m2"},  {"olmoe", "OlmoeForCausalLM", "olmoe"},
    {"qwen3moe", "Qwen3MoeForCausalLM", "qwen3_moe"},
};

// A key after the architecture's name, and the published one. A family ignores those that are not its own.
using Rename = std::pair<const char*, const char*>;

constexpr Rename kNumbers[] = {
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.scale", "attention_multiplier"},
    {"attention.q_lora_rank", "q_lora_rank"},
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"attention.sliding_window", "sliding_window"},
    {"attention.output_group_count", "o_groups"},
    {"attention.output_lora_rank", "o_lora_rank"},
    {"attention.compress_rope_freq_base", "compress_rope_theta"},
    {"attention.indexer.head_count", "index_n_heads"},
    {"attention.indexer.key_length", "index_head_dim"},
    {"attention.indexer.top_k", "index_topk"},
    {"rope.freq_base", "rope_theta"},
    {"rope.dimension_count", "rotary_dim"},
    {"rope.dimension_count", "qk_rope_head_dim"},
    {"leading_dense_block_count", "first_k_dense_replace"},
    {"expert_count", "n_routed_experts"},
    {"expert_count", "num_local_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_group_count", "n_group"},
    {"expert_group_used_count", "topk_group"},
    {"expert_weights_scale", "routed_scaling_factor"},
    {"hash_layer_count", "num_hash_layers"},
    {"nextn_predict_layers", "num_nextn_predict_layers"},
    {"hyper_connection.count", "hc_mult"},
    {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"},
    {"hyper_connection.epsilon", "hc_eps"},
    {"embedding_scale", "embedding_multiplier"},
    {"residual_scale", "residual_multiplier"},
    {"logit_scale", "logits_scaling"},
};

constexpr Rename kRopeScaling[] = {
    {"rope.scaling.factor", "factor"},
    {"rope.scaling.original_context_length", "original_max_position_embeddings"},
    {"rope.scaling.yarn_attn_factor", "attention_factor"},
    {"rope.scaling.yarn_beta_fast", "beta_fast"},
    {"rope.scaling.yarn_beta_slow", "beta_slow"},
};

constexpr const char* kUnsupported[] = {"attention.clamp_kqv",         "attention.max_alibi_bias",
                                        "attention.temperature_scale", "attn_logit_softcapping",
                                        "final_logit_softcapping",     "rope.scaling.attn_factor"};

void copy_numbers(const Config& metadata, const std::string& prefix, std::span<const Rename> renames, Json& target) {
  for (const auto& [key, published] : renames) {
    if (metadata.has(prefix + key)) target[published] = metadata.number(prefix + key);
  }
}

const Architecture& find_architecture(const Config& metadata) {
  const std::string name = metadata.text("general.architecture");
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.gguf == name) return architecture;
    known.append(known.empty() ? "" : ", ").append(architecture.gguf);
  }
  metadata.refuse("general.architecture", fmt::format("is {:.60}, which is not supported; use one of {}", name, known));
}

Json rope_scaling(const Config& metadata, const std::string& own) {
  const std::string type = metadata.text(own + "rope.scaling.type", "none");
  if (type == "none") return nullptr;
  Json scaling{{"type", type}};
  copy_numbers(metadata, own, kRopeScaling, scaling);
  if (const std::string key = own + "rope.scaling.yarn_log_multiplier"; metadata.has(key)) {
    scaling["mscale"] = scaling["mscale_all_dim"] = 10 * metadata.number(key);
  }
  return scaling;
}

void add_latent_attention(const Config& metadata, const std::string& own, Json& config) {
  const auto length = [&](const std::string& key) {
    return metadata.number(metadata.has(own + key + "_mla") ? own + key + "_mla" : own + key);
  };
  config["qk_nope_head_dim"] = length("attention.key_length") - metadata.number(own + "rope.dimension_count");
  config["v_head_dim"] = length("attention.value_length");
  config.emplace("scoring_func", "softmax");

  // Earlier converters dropped these, and llama.cpp ran without them.
  const std::string tokenizer = metadata.text("tokenizer.ggml.pre", "");
  if (tokenizer == "deepseek-v3" && config["n_routed_experts"] == 256 && !config.contains("n_group")) {
    config.update({{"n_group", 8}, {"topk_group", 4}});
  }
  if (tokenizer == "kimi-k2" && config["rope_scaling"].is_object()) config["rope_scaling"].emplace("beta_fast", 1);
  if (!config.contains("index_topk") && metadata.text("general.name", "").find("V3.2") != std::string::npos) {
    log::warning(
        "This GGUF lacks DeepSeek-V3.2's indexer, so beyond 2,048 tokens it attends as V3 does. Giving it as "
        "--kt-weight-path, with the published checkpoint as --model, keeps the indexer");
  }
}

// GGUF has a limit for each layer and kind of expert.
double swiglu_limit(const Config& metadata, const std::string& own) {
  std::vector<double> limits = metadata.numbers(own + "swiglu_clamp_exp");
  std::ranges::copy(metadata.numbers(own + "swiglu_clamp_shexp"), std::back_inserter(limits));
  if (limits.empty() || std::ranges::count(limits, limits.front()) != std::ssize(limits)) {
    metadata.refuse(own + "swiglu_clamp_exp", "must give one limit for all experts; convert the model again");
  }
  return limits.front();
}

}  // namespace

Config Gguf::model_config() const {
  const Config& keys = metadata();
  const Architecture& architecture = find_architecture(keys);
  const std::string_view name = architecture.gguf;
  const std::string own = std::string(name) + ".";
  for (const char* key : kUnsupported) {
    if (keys.number(own + key, 0) != 0) keys.refuse(own + key, "is not supported; choose another model");
  }
  const TensorInfo* embedding = stored("token_embd.weight");
  if (embedding == nullptr) fail("{} has no tensor token_embd.weight; pass a whole model", location());

  Json config{{"architectures", architecture.published},
              {"model_type", architecture.model_type},
              {"num_hidden_layers", keys.number(own + "block_count") - keys.number(own + "nextn_predict_layers", 0)},
              {"vocab_size", embedding->shape.front()},
              {"tie_word_embeddings", !contains("output.weight")},
              {"attention_bias", contains("blk.0.attn_q.bias")},
              {"use_qk_norm", contains("blk.0.attn_q_norm.weight")},
              {"norm_topk_prob", keys.flag(own + "expert_weights_norm", name == "qwen3moe")},
              {"routed_scaling_factor", 1},
              {"rope_scaling", rope_scaling(keys, own)},
              // The converter reorders these families' query and key rows.
              {"rope_adjacent_pairs", name == "llama" || name == "granitemoe"}};
  copy_numbers(keys, own, kNumbers, config);
  constexpr const char* kScores[] = {nullptr, "softmax", "sigmoid", "softmax_of_picks", "sqrtsoftplus"};
  if (const char* score = kScores[keys.integer(own + "expert_gating_func", 0, std::size(kScores) - 1, 0)]) {
    config["scoring_func"] = score;
  }
  if (name == "deepseek2" || name == "deepseek32") add_latent_attention(keys, own, config);
  if (name == "minimax-m2") config["intermediate_size"] = keys.number(own + "expert_feed_forward_length");
  if (name == "deepseek4") {
    config["compress_ratios"] = keys.integers(own + "attention.compress_ratios");
    config["swiglu_limit"] = swiglu_limit(keys, own);
  } else if (keys.number(own + "attention.sliding_window", 0) != 0) {
    keys.refuse(own + "attention.sliding_window", "is not supported; choose another model");
  }
  return Config::of(std::move(config), location());
}

Config Gguf::generation_config() const {
  constexpr Rename kSampling[] = {{"temp", "temperature"},
                                  {"top_k", "top_k"},
                                  {"top_p", "top_p"},
                                  {"min_p", "min_p"},
                                  {"penalty_repeat", "repetition_penalty"}};
  Json config{{"eos_token_id", Json::array()}};
  copy_numbers(metadata(), "general.sampling.", kSampling, config);
  for (const char* end : {"eos", "eot", "eom"}) {
    for (const int id : metadata().integers(fmt::format("tokenizer.ggml.{}_token_id", end))) {
      config["eos_token_id"].push_back(id);
    }
  }
  return Config::of(std::move(config), location());
}

}  // namespace tandem
