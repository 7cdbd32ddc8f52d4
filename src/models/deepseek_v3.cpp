// DeepSeek-V3.2, and the models that are it without the indexer: V3, V3.1, R1 and Kimi-K2.

#include <cmath>

#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/quantization.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build(const Config& config, ModelParts& parts, LatentAttentionSpec attention) {
  require_flag(config, "attention_bias", false);
  const int rotated = read_multiple(config, "qk_rope_head_dim", 16, kMaxPositionalDim);
  const Rotation rotation = read_rotation(config, parts.weights, rotated, config.flag("rope_interleave", true));
  attention.hidden = read_hidden(config);
  attention.heads = config.integer("num_attention_heads", 1, kMaxHeads);
  attention.query_rank = read_multiple(config, "q_lora_rank", kColumnMultiple, kMaxWidth);
  attention.latent_rank =
      read_multiple(config, "kv_lora_rank", parts.state.uses_fp8() ? kCacheScaleRun : kBlockColumns, kMaxHeadDim);
  attention.plain_dim = read_multiple(config, "qk_nope_head_dim", kBlockColumns, kMaxHeadDim);
  attention.value_dim = read_multiple(config, "v_head_dim", kColumnMultiple, kMaxHeadDim);
  attention.epsilon = read_positive(config, "rms_norm_eps", 1e-6);
  attention.scale =
      yarn_score_gain(rope_section(config)) / std::sqrt(static_cast<float>(attention.plain_dim + rotated));
  attention.storage = read_storage(config, "self_attn");
  return build_decoder(
      config, parts,
      {.epsilon = attention.epsilon,
       .norm_dtype = attention.norm_dtype,
       .attention = [&](const std::string& prefix) { return LatentAttention(parts, prefix, attention, rotation); },
       .feed_forward = [&](int layer,
                           const std::string& prefix) { return deepseek_feed_forward(config, parts, layer, prefix); }});
}

}  // namespace

std::unique_ptr<Model> build_deepseek_v3(const Config& config, ModelParts& parts) {
  // Some releases of V3.2 take V3's name, so that older programs load them.
  return config.has("index_topk") ? build_deepseek_v32(config, parts) : build(config, parts, {});
}

std::unique_ptr<Model> build_deepseek_v32(const Config& config, ModelParts& parts) {
  require_integer(config, "index_head_dim", kIndexHeadDim);
  return build(config, parts,
               {.index_heads = config.integer("index_n_heads", 1, kMaxIndexHeads),
                .index_keep = config.integer("index_topk", 1, kMaxWidth),
                .norm_dtype = "F32"});
}

}  // namespace tandem
