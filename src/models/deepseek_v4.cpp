// DeepSeek-V4-Flash, -0731 and V4-Pro.

#include <algorithm>

#include "base/strings.h"
#include "models/blocks.h"
#include "models/compressed_decoder.h"
#include "models/config_checks.h"
#include "models/dspark.h"
#include "models/mtp.h"

namespace tandem {
namespace {

// A config that transformers has saved lists layer_types in place of compress_ratios.
std::vector<int> ratios_of_layer_types(const Config& config) {
  const Config rates = config.section("compress_rates");
  std::vector<int> ratios;
  for (const std::string& type : config.texts("layer_types")) {
    if (type == "sliding_attention") {
      ratios.push_back(0);
      continue;
    }
    if (!is_among(type, "compressed_sparse_attention heavily_compressed_attention"))
      config.refuse("layer_types", "holds a type of attention that DeepSeek-V4 does not have; use the official config");
    ratios.push_back(type == "compressed_sparse_attention" ? kIndexedRatio : kPageTokens);
    require_integer(rates, type, ratios.back());
  }
  return ratios;
}

std::vector<CompressedAttentionSpec> read_v4_layers(const Config& config) {
  std::vector<CompressedAttentionSpec> layers;
  for (const int ratio : ratios_of_layers(config, config.has("compress_ratios") ? config.integers("compress_ratios")
                                                                                : ratios_of_layer_types(config))) {
    if (ratio != 0 && ratio != kIndexedRatio && ratio != kPageTokens)
      config.refuse("compress_ratios", "may hold only 0, 4 and 128");
    CompressedEntriesSpec& entries = layers.emplace_back(read_compressed_attention(config)).entries;
    entries.ratio = ratio;
    if (ratio != kIndexedRatio) entries.index_keep = 0;
  }
  return layers;
}

int read_hash_layers(const Config& config) {
  const std::vector<std::string> types = config.texts("mlp_layer_types");
  const auto listed = static_cast<int>(std::ranges::count(types, "hash_moe"));
  return config.integer("num_hash_layers", 0, kMaxLayers, types.empty() ? std::nullopt : std::optional(listed));
}

std::unique_ptr<Model> build_deepseek_v4(const Config& config, ModelParts& parts) {
  const HyperConnectionSpec residuals = read_hyper_connections(config);
  std::vector<CompressedAttentionSpec> layers = read_v4_layers(config);
  const int hash_layers = std::min(read_hash_layers(config), static_cast<int>(layers.size()));
  layers.emplace_back(read_compressed_attention(config)).entries.index_keep = 0;  // a draft layer has only its window
  DecoderSpec spec = compressed_decoder(config, parts, layers, hash_layers);
  const auto to_head = [&](const std::string& prefix) {
    return std::make_unique<HyperMixer>(parts, prefix + "hc_head_", prefix + "norm", residuals, kResiduals);
  };
  spec.mtp = {.layer = "mtp.0.",
              .embedding_norm = "mtp.0.enorm",
              .state_norm = "mtp.0.hnorm",
              .projection = "mtp.0.e_proj",
              .storage = layers.back().storage,
              .state_projection = "mtp.0.h_proj",
              .to_head = [&] { return to_head("mtp.0."); }};
  if (parts.weights.checkpoint().container() == Container::kGguf) {
    const std::string layer = "layers." + std::to_string(layers.size() - 1) + ".";
    spec.mtp = joined_mtp(layer);
    spec.mtp->to_head = [&, layer] {
      return std::make_unique<HyperMixer>(parts, "hc_head_", layer + "shared_head.norm", residuals, kResiduals);
    };
  }
  spec.to_attention = [&](const std::string& prefix) {
    return std::make_unique<HyperMixer>(parts, prefix + "hc_attn_", prefix + "attn_norm", residuals, kHyperMixes);
  };
  spec.to_feed_forward = [&](const std::string& prefix) {
    return std::make_unique<HyperMixer>(parts, prefix + "hc_ffn_", prefix + "ffn_norm", residuals, kHyperMixes);
  };
  spec.to_head = [&] { return to_head(""); };
  const DsparkSpec dspark{.attention = layers.back(),
                          .targets_leave = true,
                          .markov_embedding = "markov_head.markov_w1",
                          .markov_head = "markov_head.markov_w2",
                          .to_attention = spec.to_attention,
                          .to_feed_forward = spec.to_feed_forward,
                          .to_head = to_head};
  spec.draft_head = [&](const Vocabulary& vocabulary) { return build_dspark(config, parts, dspark, vocabulary); };
  return build_decoder(config, parts, spec);
}

}  // namespace

Family deepseek_v4_family() {
  Family family = compressed_family();
  family.architecture = "DeepseekV4ForCausalLM";
  family.model_type = "deepseek_v4";
  family.build = build_deepseek_v4;
  GgufDescription& gguf = family.gguf;
  gguf.architecture = "deepseek4";
  gguf.keys.push_back({"num_hash_layers", "hash_layer_count"});
  gguf.tensors.insert(gguf.tensors.end(), {{"hc_head_fn", "output_hc_fn.weight"},
                                           {"hc_head_base", "output_hc_base.weight"},
                                           {"hc_head_scale", "output_hc_scale.weight"}});
  gguf.layer_tensors.insert(gguf.layer_tensors.end(), {{"attn.compressor.ape", "attn_compressor_ape.weight"},
                                                       {"attn.indexer.compressor.ape", "indexer_compressor_ape.weight"},
                                                       {"attn.indexer.compressor.wkv", "indexer_compressor_kv"},
                                                       {"attn.indexer.compressor.wgate", "indexer_compressor_gate"},
                                                       {"attn.indexer.compressor.norm", "indexer_compressor_norm"},
                                                       {"ffn.gate.tid2eid", "ffn_gate_tid2eid.weight"}});
  return family;
}

}  // namespace tandem
