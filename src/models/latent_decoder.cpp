#include "models/latent_decoder.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/mtp.h"
#include "models/quantization.h"
#include "models/rope_config.h"

namespace tandem {

MlaSpec read_indexer(const Config& config, const char* norm_dtype) {
  require_integer(config, "index_head_dim", kIndexHeadDim);
  return {.index_heads = config.integer("index_n_heads", 1, kMaxIndexHeads),
          .index_keep = config.integer("index_topk", 1, kMaxWidth),
          .norm_dtype = norm_dtype};
}

void read_mla(const Config& config, const ModelParts& parts, int rotated_dimensions, MlaSpec& attention) {
  require_flag(config, "attention_bias", false);
  attention.hidden = read_hidden(config);
  attention.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  attention.q_lora_rank = read_multiple(config, "q_lora_rank", kColumnMultiple, kMaxWidth);
  attention.kv_lora_rank =
      read_multiple(config, "kv_lora_rank", parts.state.uses_fp8() ? kCacheScaleRun : kBlockColumns, kMaxHeadDim);
  attention.plain_dim = read_multiple(config, "qk_nope_head_dim", kBlockColumns, kMaxHeadDim);
  attention.value_dim = read_multiple(config, "v_head_dim", kColumnMultiple, kMaxHeadDim);
  attention.epsilon = read_positive(config, "rms_norm_eps", 1e-6);
  attention.scale = 1 / std::sqrt(static_cast<float>(attention.plain_dim + rotated_dimensions));
  attention.storage = read_storage(config, "self_attn");
}

std::unique_ptr<Model> build_with_latent_attention(const Config& config, ModelParts& parts, MlaSpec attention,
                                                   const std::vector<bool>& reuses_selection) {
  const Config rope = rope_section(config);
  const int rotated = read_multiple(config, "qk_rope_head_dim", 16, kMaxPositionalDim);
  if (rope.number("partial_rotary_factor", 1) != 1)
    rope.refuse("partial_rotary_factor", "must be 1, as qk_rope_head_dim says how many dimensions rotate");
  const Rotation rotation = read_rotation(config, parts.weights, rotated, config.flag("rope_interleave", true));
  read_mla(config, parts, rotated, attention);
  attention.scale *= yarn_score_gain(rope);
  attention.shares_selection = std::ranges::count(reuses_selection, true) > 0;

  DecoderSpec spec{.epsilon = attention.epsilon, .norm_dtype = attention.norm_dtype};
  spec.attention = [&](int layer, const std::string& prefix) {
    attention.reuses_selection = layer < std::ssize(reuses_selection) && reuses_selection[layer];
    return std::make_unique<Mla>(parts, prefix + "self_attn.", attention, rotation);
  };
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    return deepseek_feed_forward(config, parts, layer, prefix);
  };
  spec.mtp = appended_mtp(config);
  return build_decoder(config, parts, spec);
}

void complete_latent_config(const Gguf& /*file*/, const Config& own, nlohmann::json& config) {
  // Where the _mla keys are there, the plain ones give the sizes of the latent.
  const auto length = [&](const std::string& key) { return own.number(own.has(key + "_mla") ? key + "_mla" : key); };
  config["qk_nope_head_dim"] = length("attention.key_length") - own.number("rope.dimension_count");
  config["v_head_dim"] = length("attention.value_length");
}

Family latent_family() {
  return {.rope_keys = "qk_rope_head_dim rope_interleave indexer_rope_interleave",
          .gguf = {.keys = {{"qk_rope_head_dim", "rope.dimension_count"},
                            {"q_lora_rank", "attention.q_lora_rank"},
                            {"kv_lora_rank", "attention.kv_lora_rank"},
                            {"index_n_heads", "attention.indexer.head_count"},
                            {"index_head_dim", "attention.indexer.key_length"},
                            {"index_topk", "attention.indexer.top_k"}},
                   .complete_config = complete_latent_config,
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
          .skipped = {.draft_markers = {".enorm.", ".eh_proj."}, .redundant_suffixes = {".attn_kv_b.weight"}}};
}

}  // namespace tandem
