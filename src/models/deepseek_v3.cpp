// DeepSeek-V3.2, and the models that are it without the indexer: V3, V3.1, R1 and Kimi-K2. All have multi-head latent
// attention (MLA), and routed experts beside a shared one.

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "checkpoint/gguf/gguf.h"
#include "layers/mla.h"
#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/family.h"
#include "models/quantization.h"
#include "models/rope_config.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_with_latent_attention(const Config& config, ModelParts& parts, MlaSpec attention) {
  require_flag(config, "attention_bias", false);
  const Config rope = rope_section(config);
  const int rotated = read_multiple(config, "qk_rope_head_dim", 16, kMaxPositionalDim);
  if (rope.number("partial_rotary_factor", 1) != 1)
    rope.refuse("partial_rotary_factor", "must be 1, as qk_rope_head_dim says how many dimensions rotate");
  const Rotation rotation = read_rotation(config, parts.weights, rotated, config.flag("rope_interleave", true));
  attention.hidden = read_hidden(config);
  attention.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  attention.q_lora_rank = read_multiple(config, "q_lora_rank", kColumnMultiple, kMaxWidth);
  attention.kv_lora_rank =
      read_multiple(config, "kv_lora_rank", parts.state.uses_fp8() ? kCacheScaleRun : kBlockColumns, kMaxHeadDim);
  attention.plain_dim = read_multiple(config, "qk_nope_head_dim", kBlockColumns, kMaxHeadDim);
  attention.value_dim = read_multiple(config, "v_head_dim", kColumnMultiple, kMaxHeadDim);
  attention.epsilon = read_positive(config, "rms_norm_eps", 1e-6);
  attention.scale = yarn_score_gain(rope) / std::sqrt(static_cast<float>(attention.plain_dim + rotated));
  attention.storage = read_storage(config, "self_attn");

  DecoderSpec spec{.epsilon = attention.epsilon, .norm_dtype = attention.norm_dtype};
  spec.attention = [&](int /*layer*/, const std::string& prefix) {
    return std::make_unique<Mla>(parts, prefix + "self_attn.", attention, rotation);
  };
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    return deepseek_feed_forward(config, parts, layer, prefix);
  };
  return build_decoder(config, parts, spec);
}

std::unique_ptr<Model> build_deepseek_v32(const Config& config, ModelParts& parts) {
  require_integer(config, "index_head_dim", kIndexHeadDim);
  require_flag(config, "indexer_rope_interleave", false);
  return build_with_latent_attention(config, parts,
                                     {.index_heads = config.integer("index_n_heads", 1, kMaxIndexHeads),
                                      .index_keep = config.integer("index_topk", 1, kMaxWidth),
                                      .norm_dtype = "F32"});
}

std::unique_ptr<Model> build_deepseek_v3(const Config& config, ModelParts& parts) {
  // Some releases of V3.2 take V3's name, so that older programs load them.
  return config.has("index_topk") ? build_deepseek_v32(config, parts) : build_with_latent_attention(config, parts, {});
}

void complete_v3_config(const Gguf& file, const Config& own, nlohmann::json& config) {
  // Where the _mla keys are there, the plain ones give the sizes of the latent.
  const auto length = [&](const std::string& key) { return own.number(own.has(key + "_mla") ? key + "_mla" : key); };
  config["qk_nope_head_dim"] = length("attention.key_length") - own.number("rope.dimension_count");
  config["v_head_dim"] = length("attention.value_length");

  // Earlier converters dropped these, and llama.cpp ran without them.
  const std::string tokenizer = file.metadata().text("tokenizer.ggml.pre", "");
  if (tokenizer == "deepseek-v3" && config["n_routed_experts"] == 256 && !config.contains("n_group"))
    config.update({{"n_group", 8}, {"topk_group", 4}});
  if (tokenizer == "kimi-k2" && config["rope_scaling"].contains("factor"))
    config["rope_scaling"].emplace("beta_fast", 1);
  if (!config.contains("index_topk") && file.metadata().text("general.name", "").find("V3.2") != std::string::npos) {
    log::warning(
        "This GGUF lacks DeepSeek-V3.2's indexer, so beyond 2,048 tokens it attends as V3 does. Giving it as "
        "--kt-weight-path, with the published checkpoint as --model, keeps the indexer");
  }
}

}  // namespace

Family deepseek_v3_family() {
  return {.architecture = "DeepseekV3ForCausalLM",
          .model_type = "deepseek_v3",
          .build = build_deepseek_v3,
          .rope_keys = "qk_rope_head_dim rope_interleave indexer_rope_interleave",
          .gguf = {.architecture = "deepseek2",
                   .keys = {{"qk_rope_head_dim", "rope.dimension_count"},
                            {"q_lora_rank", "attention.q_lora_rank"},
                            {"kv_lora_rank", "attention.kv_lora_rank"},
                            {"index_n_heads", "attention.indexer.head_count"},
                            {"index_head_dim", "attention.indexer.key_length"},
                            {"index_topk", "attention.indexer.top_k"}},
                   // A file without a gating function is DeepSeek-V2, whose softmax routing is then refused.
                   .defaults = R"({"scoring_func": "softmax"})",
                   .complete_config = complete_v3_config,
                   .layer_tensors = {{"self_attn.q_a_proj", "attn_q_a"},
                                     {"self_attn.q_a_layernorm", "attn_q_a_norm"},
                                     {"self_attn.q_b_proj", "attn_q_b"},
                                     {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                                     {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
                                     {"self_attn.kv_b_proj", "attn_kv_b"},
                                     {"self_attn.k_b_proj", "attn_k_b"},
                                     {"self_attn.v_b_proj", "attn_v_b"},
                                     {"self_attn.indexer.wq_b", "indexer.attn_q_b"},
                                     {"self_attn.indexer.wk", "indexer.attn_k"},
                                     {"self_attn.indexer.k_norm", "indexer.k_norm"},
                                     {"self_attn.indexer.weights_proj", "indexer.proj"}}},
          // ik_llama.cpp's converter writes attn_kv_b beside its two halves.
          .skipped = {.draft_markers = {".enorm.", ".eh_proj."}, .redundant_suffixes = {".attn_kv_b.weight"}},
          .chat = {.end_of_turn = {"<|im_end|>"}}};  // Kimi-K2's
}

Family deepseek_v32_family() {
  Family family = deepseek_v3_family();
  family.architecture = "DeepseekV32ForCausalLM";
  family.model_type = "deepseek_v32";
  family.build = build_deepseek_v32;
  family.gguf.architecture = "deepseek32";
  family.chat = {};
  return family;
}

}  // namespace tandem
