// DeepSeek-V4.1-Flash and -1017. Runs of layers share their compressed entries and their selections, each block's input
// is mixed by the connection before its own, and Engram adds rows of n-gram tables.

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/numpy_random.h"
#include "models/blocks.h"
#include "models/compressed_decoder.h"
#include "models/config_checks.h"
#include "models/dspark.h"
#include "models/ngram_config.h"

namespace tandem {
namespace {

Candidates read_candidates(const Config& config, int index_keep) {
  const Candidates candidates{.run = config.integer("candidate_block_size", 1, kPageTokens),
                              .keep = config.integer("candidate_topk_blocks", 1, kMaxWidth)};
  if ((candidates.keep - 1) * candidates.run < index_keep)
    config.refuse("candidate_topk_blocks", "holds too few entries for index_topk; use the official config");
  return candidates;
}

CompressedAttentionSpec read_v41_attention(const Config& config) {
  CompressedAttentionSpec attention = read_compressed_attention(config);
  attention.normalizes_heads = false;
  attention.window_rounding = HeadRounding::kMxfp8;
  return attention;
}

std::vector<CompressedAttentionSpec> read_v41_layers(const Config& config) {
  const std::vector<int> entry_sources = read_layer_list(config, "kv_source_layer_ids");
  const std::vector<int> index_sources = read_layer_list(config, "index_source_layer_ids");
  const int candidate_source = config.integer("candidate_source_layer_id", -1, kMaxLayers, -1);
  std::vector<CompressedAttentionSpec> layers;
  int shared_ratio = 0;
  for (const int ratio : ratios_of_layers(config, config.integers("compress_ratios"))) {
    const int layer = static_cast<int>(layers.size());
    CompressedEntriesSpec& entries = layers.emplace_back(read_v41_attention(config)).entries;
    entries.ratio = ratio;
    entries.shared = true;
    entries.makes_entries = std::ranges::binary_search(entry_sources, layer);
    entries.selects = std::ranges::binary_search(index_sources, layer);
    if (ratio < 0 || ratio > 2) config.refuse("compress_ratios", "may hold only 0, 1 and 2");
    if (entries.makes_entries) shared_ratio = ratio;
    if ((ratio > 0 || entries.selects) && (ratio == 0 || ratio != shared_ratio))
      config.refuse("kv_source_layer_ids", "must start each run of one ratio; use the official config");
    if ((entries.makes_entries || layer == candidate_source) && !entries.selects)
      config.refuse("index_source_layer_ids", "lacks a source of entries or of candidates; use the official config");
    if (candidate_source < 0 || layer < candidate_source) continue;
    if (entries.makes_entries && layer > candidate_source)
      config.refuse("candidate_source_layer_id", "comes before the last source of entries; use the official config");
    entries.candidates = read_candidates(config, entries.index_keep);
    entries.candidates.chooses = layer == candidate_source;
  }
  return layers;
}

// The safetensors hold none of the hash's constants. `index` counts the layers that have a table.
NgramHash derive_engram_hash(const Config& config, int layer, int index, int tokens, int heads) {
  constexpr int kSeedPerLayer = 10007;
  const int classes = config.integer("engram_compressed_vocab_size", 1, kMaxVocabulary);
  NgramHash hash{numpy_integers(kSeedPerLayer * layer, INT64_MAX / classes / 2, tokens)};
  for (uint64_t& multiplier : hash.multipliers) multiplier = 2 * multiplier + 1;
  hash.sizes = primes_from(config.integer("engram_vocab_size", 1, INT32_MAX), (index + 1) * heads);
  hash.sizes.erase(hash.sizes.begin(), hash.sizes.end() - heads);
  hash.offsets = offsets_of(hash.sizes);
  const std::vector<uint64_t> rows = config.large_integers("engram_num_embeddings");
  if (index >= std::ssize(rows) || rows[index] != hash.offsets.back() + hash.sizes.back())
    config.refuse("engram_num_embeddings", "contradicts engram_vocab_size; use the official config");
  return hash;
}

std::vector<int32_t> read_engram_classes(const Config& config, const ModelParts& parts) {
  if (config.has("engram.token_map")) return config.integers("engram.token_map");
  if (parts.weights.checkpoint().container() == Container::kDummy) return {};
  std::vector<int32_t> classes = parts.read_token_classes();
  const int expected = config.integer("engram_compressed_vocab_size", 1, kMaxVocabulary);
  if (const int found = std::ranges::max(classes) + 1; found != expected) {
    config.refuse(
        "engram_compressed_vocab_size",
        fmt::format("is {}, but the tokenizer has {} classes of tokens; use the model's own", expected, found));
  }
  return classes;
}

NgramMemory build_engram(const Config& config, ModelParts& parts, int layer, int index, const std::string& prefix) {
  const int tokens = config.integer("engram_max_ngram_size", 2, kMaxNgramTokens);
  const int heads = (tokens - 1) * config.integer("engram_n_heads", 1, kMaxHeadsPerNgram);
  const bool from_gguf = config.has("ple.head_offsets");
  NgramHash hash = from_gguf ? read_gguf_hash(config, index, tokens, heads)
                             : derive_engram_hash(config, layer, index, tokens, heads);
  hash.padding = config.integer("engram_pad_token_id", 0, kMaxVocabulary);
  const auto rows = static_cast<int64_t>(std::reduce(hash.sizes.begin(), hash.sizes.end()));
  const StoredTable stored(parts.weights.checkpoint(), from_gguf ? kGgufNgramModule : prefix + "embed", rows,
                           read_multiple(config, "engram_head_dim", kBlockColumns, kMaxHeadDim), 0, true);
  const auto with_classes = [config, &parts, hash]() mutable {
    hash.classes = read_engram_classes(config, parts);
    return hash;
  };
  const NgramTable& table =
      parts.ngram_tables.emplace_back(stored, NgramTable::Spec{layer, tokens, heads, rows, with_classes});
  const CompressedAttentionSpec usual = read_compressed_attention(config);
  return NgramMemory::engram(parts, prefix, table, usual.hidden, usual.epsilon, usual.storage);
}

std::unique_ptr<Model> build_deepseek_v41(const Config& config, ModelParts& parts) {
  require_integer(config, "num_hash_layers", 0);
  require_integer(config, "gate_temp", 1);
  DecoderSpec spec = compressed_decoder(config, parts, read_v41_layers(config), 0);
  const HyperConnectionSpec residuals = read_hyper_connections(config);
  const HyperMixer* earlier = nullptr;
  // The first block reads one of the residuals, which are all alike there.
  const auto connection = [&](const std::string& prefix, const std::string& norm, int outputs) {
    const Collapse collapse = earlier != nullptr ? Collapse::kEarlierPre : Collapse::kMean;
    auto mixer = std::make_unique<HyperMixer>(parts, prefix, norm, residuals, outputs, collapse, earlier);
    earlier = mixer.get();
    return mixer;
  };
  spec.to_attention = [&](const std::string& prefix) {
    return connection(prefix + "hc_attn_", prefix + "attn_norm", kHyperMixes);
  };
  spec.to_feed_forward = [&](const std::string& prefix) {
    return connection(prefix + "hc_ffn_", prefix + "ffn_norm", kHyperMixes);
  };
  spec.to_head = [&] { return connection("", "norm", 0); };
  const DsparkSpec dspark{.attention = read_v41_attention(config),
                          .markov_embedding = "markov_head.embed",
                          .markov_head = "markov_head.head",
                          .to_attention = spec.to_attention,
                          .to_feed_forward = spec.to_feed_forward,
                          .to_head = [&](const std::string& prefix) { return connection("", prefix + "norm", 0); }};
  spec.draft_head = [&](const Vocabulary& vocabulary) {
    earlier = nullptr;
    return build_dspark(config, parts, dspark, vocabulary);
  };

  const std::vector<int> with_table = read_layer_list(config, "engram_layer_ids");
  if (std::ranges::binary_search(with_table, 0))
    config.refuse("engram_layer_ids", "may not list the first layer; use the official config");
  spec.memory = [&](int layer, const std::string& prefix) -> std::optional<NgramMemory> {
    const auto found = std::ranges::find(with_table, layer);
    if (found == with_table.end()) return std::nullopt;
    return build_engram(config, parts, layer, static_cast<int>(found - with_table.begin()), prefix + "engram.");
  };
  return build_decoder(config, parts, spec);
}

void complete_v41_config(const Gguf& file, const Config& own, nlohmann::json& config) {
  complete_compressed_config(file, own, config);
  config["kv_source_layer_ids"] = own.integers("attention.kv_source_layers");
  config["index_source_layer_ids"] = own.integers("attention.indexer.source_layers");
  config["engram_layer_ids"] = own.integers("ple.layers");
  if (!own.has("ple.layers")) return;
  complete_ngram_config(own, config);
  if (!own.has("engram.token_map")) own.refuse("engram.token_map", "is missing; convert the model again");
  config["engram.token_map"] = own.integers("engram.token_map");
}

}  // namespace

Family deepseek_v41_family() {
  Family family = compressed_family();
  family.architecture = "DeepseekV41ForCausalLM";
  family.model_type = "deepseek_v41";
  family.build = build_deepseek_v41;
  GgufDescription& gguf = family.gguf;
  gguf.architecture = "deepseek41";
  gguf.complete_config = complete_v41_config;
  gguf.keys.insert(gguf.keys.end(), {{"candidate_source_layer_id", "attention.indexer.candidate_source_layer"},
                                     {"candidate_topk_blocks", "attention.indexer.candidate_top_k_blocks"},
                                     {"candidate_block_size", "attention.indexer.candidate_block_size"},
                                     {"engram_max_ngram_size", "ple.ngram_size"},
                                     {"engram_n_heads", "ple.heads_per_ngram"},
                                     {"engram_head_dim", "embedding_length_per_layer_input"},
                                     {"engram_pad_token_id", "engram.pad_token_id"}});
  gguf.layer_tensors.insert(gguf.layer_tensors.end(), {{"attn.indexer.wk", "indexer.attn_k"},
                                                       {"attn.indexer.k_norm", "indexer.k_norm"},
                                                       {"engram.wkv", "engram_kv"},
                                                       {"engram.q_weight", "engram_gate.weight"}});
  // The router has another bias for images' tokens.
  family.skipped.redundant_suffixes = {".gate.bias_vl", ".exp_probs_b_vl.bias"};
  family.skipped.vision_prefixes = {"vision.", "aligner.", "image_start", "image_end", "image_newline"};
  return family;
}

}  // namespace tandem
