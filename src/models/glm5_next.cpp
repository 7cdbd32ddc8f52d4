// GLM-5.3-Flash. Three layers in four have Kimi Delta Attention, and the fourth has MLA without RoPE, whose indexer
// picks blocks of tokens. The experts are DeepSeek-V3's, and the hyper-connections V4's.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "layers/kda.h"
#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/latent_decoder.h"
#include "models/mtp.h"

namespace tandem {
namespace {

// transformers saves the section's keys again at the top level, under other names. The section wins.
KdaSpec read_kda(const Config& config) {
  constexpr int kMaxTaps = 16;
  const Config section = config.section("linear_attn_config");
  const auto place = [&](const char* own, const char* flat) {
    const bool nested = std::ranges::count(section.keys(), own) > 0;
    return std::pair{nested ? &section : &config, nested ? own : flat};
  };
  const auto integer = [&](const char* own, const char* flat, int least, int most, int usual) {
    const auto [holder, key] = place(own, flat);
    return holder->integer(key, least, most, usual);
  };
  integer("head_dim", "linear_head_dim", kDeltaHeadDim, kDeltaHeadDim, kDeltaHeadDim);
  const auto [holder, key] = place("gate_lower_bound", "linear_lower_bound");
  const double bound = holder->number(key, std::ranges::count(holder->keys(), key) > 0 ? 0 : kLeastChannelLogDecay);
  if (bound < kLeastChannelLogDecay || bound >= 0)
    holder->refuse(key, "must be a negative number from -5 on; choose another model");
  return {.hidden = read_hidden(config),
          .heads = integer("num_heads", "linear_num_heads", 1, kMaxHeads, 64),
          .taps = integer("short_conv_kernel_size", "linear_conv_kernel_dim", 2, kMaxTaps, 4),
          .epsilon = read_positive(config, "rms_norm_eps"),
          .least_log_decay = static_cast<float>(bound)};
}

MlaSpec read_pooled_mla(const Config& config, const ModelParts& parts) {
  require_integer(config, "qk_rope_head_dim", 0);
  require_flag(config, "index_kpool_compress", true);
  require_flag(config, "index_kpool_always_select_tail", true);
  const std::vector<std::string> indexers = config.texts("indexer_types");
  if (std::ranges::count(indexers, "full") != std::ssize(indexers))
    config.refuse("indexer_types", "must be full in every layer; choose another model");
  MlaSpec attention = read_indexer(config, "BF16");
  read_mla(config, parts, 0, attention);
  attention.index_block_shift = read_block_shift(config, "index_kpool");
  attention.index_keep =
      read_multiple(config, "index_topk", 1 << attention.index_block_shift, kMaxWidth) >> attention.index_block_shift;
  attention.quantizes_all = false;
  return attention;
}

bool is_dense_glm_layer(const Config& config, int layer) {
  const std::vector<std::string> types = config.texts("mlp_layer_types");
  if (types.empty()) return layer < config.integer("first_k_dense_replace", 0, kMaxLayers, 3);
  if (layer >= std::ssize(types) || (types[layer] != "dense" && types[layer] != "sparse"))
    config.refuse("mlp_layer_types", "must say dense or sparse for every layer; use the model's own config");
  return types[layer] == "dense";
}

std::unique_ptr<Model> build_glm5_next(const Config& config, ModelParts& parts) {
  require_flag(config, "mhc", true);
  const KdaSpec linear = read_kda(config);
  const MlaSpec sparse = read_pooled_mla(config, parts);
  const std::vector<bool> is_linear = read_linear_layers(config, "deepseek_sparse_attention full_attention");
  const float limit = read_positive(config, "swiglu_limit", 10);
  HyperConnectionSpec residuals = read_hyper_connections(config);
  residuals.projection_dtype = "BF16";

  const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  DecoderSpec spec{.mtp = appended_mtp(config)};
  spec.attention = [&](int layer, const std::string& prefix) -> std::unique_ptr<Block> {
    if (layer >= layers || !is_linear[layer])
      return std::make_unique<Mla>(parts, prefix + "self_attn.", sparse, Rotation());
    return std::make_unique<DeltaNet>(parts, declare_kda(parts, prefix + "self_attn.", linear));
  };
  spec.feed_forward = [&](int layer, const std::string& prefix) {
    return layer < layers && is_dense_glm_layer(config, layer) ? dense_mlp(config, parts, prefix, limit)
                                                               : deepseek_moe(config, parts, layer, prefix, limit);
  };
  spec.to_attention = [&](const std::string& prefix) {
    return std::make_unique<HyperMixer>(parts, prefix + "hc_attn_", prefix + "input_layernorm", residuals, kHyperMixes);
  };
  spec.to_feed_forward = [&](const std::string& prefix) {
    return std::make_unique<HyperMixer>(parts, prefix + "hc_ffn_", prefix + "post_attention_layernorm", residuals,
                                        kHyperMixes);
  };
  spec.to_head = [&] { return std::make_unique<HyperMixer>(parts, "", "model.norm", residuals, 0, Collapse::kMean); };
  return build_decoder(config, parts, spec);
}

void complete_glm5_next_config(const Gguf& file, const Config& own, nlohmann::json& config) {
  complete_latent_config(file, own, config);
  for (const int heads : own.integers("attention.head_count_kv"))
    config["layer_types"].push_back(heads == 0 ? "linear_attention" : "deepseek_sparse_attention");
  for (const bool full : own.flags("attention.indexer.types"))
    config["indexer_types"].push_back(full ? "full" : "shared");
  config["linear_num_heads"] = own.number("attention.head_count");
  config["linear_lower_bound"] = own.number("kda.gate_lower_bound");
  config["index_kpool_always_select_tail"] = own.flag("attention.indexer.kpool_select_tail", true);
  config["swiglu_limit"] = read_gguf_swiglu_limit(own);
}

}  // namespace

Family glm5_next_family() {
  Family family = latent_family();
  family.architecture = "Glm5NextForConditionalGeneration";
  family.model_type = "glm5_next";
  family.build = build_glm5_next;
  GgufDescription& gguf = family.gguf;
  gguf.architecture = "glm5-next";
  gguf.complete_config = complete_glm5_next_config;
  gguf.keys.insert(gguf.keys.end(), {{"", "attention.head_count_kv"},
                                     {"index_kpool", "attention.indexer.kpool"},
                                     {"linear_head_dim", "kda.head_dim"},
                                     {"linear_conv_kernel_dim", "ssm.conv_kernel"}});
  gguf.layer_tensors.insert(gguf.layer_tensors.end(),
                            {{"self_attn.q_conv1d", "ssm_conv1d_q"},
                             {"self_attn.k_conv1d", "ssm_conv1d_k"},
                             {"self_attn.v_conv1d", "ssm_conv1d_v"},
                             {"self_attn.f_a_proj", "ssm_f_a"},
                             {"self_attn.f_b_proj", "ssm_f_b"},
                             {"self_attn.g_a_proj", "ssm_g_a"},
                             {"self_attn.g_b_proj", "ssm_g_b"},
                             {"self_attn.b_proj", "ssm_beta"},
                             {"self_attn.A_log", "ssm_a"},
                             {"self_attn.dt_bias", "ssm_dt.bias"},
                             {"self_attn.o_norm", "ssm_norm"},
                             {"self_attn.indexer.index_kpool_compress_gate", "indexer_compressor_gate.weight"},
                             {"self_attn.indexer.index_kpool_compress_ape", "indexer_compressor_ape.weight"}});
  describe_hyper_connections(gguf);
  family.skipped.vision_prefixes = {"model.visual.", "visual."};
  // A turn has no closing token. It ends where the next one opens.
  family.chat = {.end_of_turn = {"<|endoftext|>", "<|user|>", "<|observation|>"}};
  return family;
}

}  // namespace tandem
