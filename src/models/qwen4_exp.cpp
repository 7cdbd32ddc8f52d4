// Qwen3.8-Flash-Next. It has Qwen3.5's blocks between gated residuals, an indexer in each full layer, and an n-gram
// table, which its config calls PLE.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "layers/gated_residual.h"
#include "models/config_checks.h"
#include "models/mtp.h"
#include "models/ngram_config.h"
#include "models/qwen_hybrid.h"
#include "models/rope_config.h"

namespace tandem {
namespace {

BlockIndexerSpec read_block_indexer(const Config& config) {
  require_integer(config, "indexer_head_dim", kIndexHeadDim);
  require_integer(config, "indexer_kv_heads", 1);
  const int head_dim = config.integer("head_dim", 1, kMaxHeadDim);
  if (read_rotated_dimensions(config, rope_section(config), "rotary_dim", head_dim, 0.25) > kIndexHeadDim)
    config.refuse("partial_rotary_factor", "rotates more than the indexer's heads have; use the model's own config");
  const int shift = read_block_shift(config, "indexer_compress_ratio");
  return {config.integer("indexer_n_heads", 1, kMaxIndexHeads), shift,
          read_multiple(config, "indexer_budget", 1 << shift, kMaxWidth) >> shift};
}

// The hash's constants are tensors, and what the config implies serves for dummy weights.
std::function<NgramHash()> hash_from_tensors(Checkpoint& checkpoint, const std::string& prefix,
                                             const NgramHash& implied) {
  const auto find = [&](const char* name, const std::vector<uint64_t>& values) {
    return &find_tensor(checkpoint,
                        {prefix + name, "I64", {std::ssize(values)}, TensorSpec::Fill::kDistinctIds, 0x1p40F});
  };
  return
      [&checkpoint, implied, multipliers = find("layer_multipliers", implied.multipliers),
       sizes = find("ngram_heads_vocab_sizes", implied.sizes), offsets = find("ngram_heads_offsets", implied.offsets)] {
        NgramHash hash = implied;
        checkpoint.read(*multipliers, 0, std::as_writable_bytes(std::span(hash.multipliers)));
        if (checkpoint.container() == Container::kDummy) return hash;
        checkpoint.read(*sizes, 0, std::as_writable_bytes(std::span(hash.sizes)));
        checkpoint.read(*offsets, 0, std::as_writable_bytes(std::span(hash.offsets)));
        return hash;
      };
}

// Of the `index`-th layer that has a table.
NgramMemory build_ple(const Config& config, ModelParts& parts, int layer, int index, const std::string& prefix) {
  constexpr int kMaxTaps = 16;
  Checkpoint& checkpoint = parts.weights.checkpoint();
  const int hidden = read_hidden(config);
  const int tokens = config.integer("ngram_size", 2, kMaxNgramTokens, 3);
  const int heads = (tokens - 1) * config.integer("heads_per_ngram", 1, kMaxHeadsPerNgram, 8);
  const int columns = read_multiple(config, "ple_embed_dim", heads * kColumnMultiple, kMaxWidth, hidden) / heads;
  const std::vector<int> ends_of_text = config.integers("eos_token_id");
  if (ends_of_text.empty())
    config.refuse("eos_token_id", "is missing, and n-grams end there; use the model's own config");

  const bool from_gguf = config.has("ple.head_offsets");
  NgramHash hash = from_gguf ? read_gguf_hash(config, index, tokens, heads) : NgramHash{std::vector<uint64_t>(tokens)};
  if (!from_gguf) {
    hash.sizes = primes_from(config.integer("ngram_vocab_size_base", 1, INT32_MAX, 20'000'000), (index + 1) * heads);
    hash.sizes.erase(hash.sizes.begin(), hash.sizes.end() - heads);
    hash.offsets = offsets_of(hash.sizes);
  }
  hash.padding = ends_of_text.front();
  hash.padding_ends_text = true;
  const auto rows = round_up<int64_t>(static_cast<int64_t>(hash.offsets.back() + hash.sizes.back()),
                                      config.integer("make_ngram_vocab_size_divisible_by", 1, INT32_MAX, 128));
  const std::string own = prefix + "ple_embedding.";
  const StoredTable stored(checkpoint, from_gguf ? kGgufNgramModule : own + "ngram_embedding", rows, columns,
                           from_gguf ? 0 : config.integer("split_ngram_parts", 1, UINT16_MAX, 512), false);
  NgramTable::Spec table{layer, tokens, heads, stored.rows(), [hash] { return hash; }};
  if (!from_gguf) table.make_hash = hash_from_tensors(checkpoint, own, hash);
  return NgramMemory::with_convolution(parts, prefix, parts.ngram_tables.emplace_back(stored, table), hidden,
                                       read_positive(config, "rms_norm_eps", 1e-6),
                                       config.integer("ple_conv_kernel_size", 2, kMaxTaps, 4), /*dilation=*/tokens);
}

std::unique_ptr<Model> build_qwen4_exp(const Config& config, ModelParts& parts) {
  require_integer(config, "hc_count", kResiduals);
  const std::string gate = config.text("output_gate_type", "silu");
  if (!is_among(gate, "sigmoid silu"))
    config.refuse("output_gate_type", "must be sigmoid or silu; choose another model");
  DecoderSpec spec =
      qwen_hybrid_decoder(config, parts, {.gates_by_silu = gate == "silu", .indexer = read_block_indexer(config)});

  const GatedResidualSpec residual{read_hidden(config), read_multiple(config, "hc_lowrank", kPanelRows, kMaxWidth),
                                   spec.epsilon};
  const auto connection = [&](const std::string& module, bool before_block) {
    return std::make_unique<GatedResidual>(parts, module, residual, before_block);
  };
  spec.to_attention = [&](const std::string& prefix) { return connection(prefix + "attn_hyper_connection.", true); };
  spec.to_feed_forward = [&](const std::string& prefix) { return connection(prefix + "mlp_hyper_connection.", true); };
  spec.to_head = [&] { return connection("model.hyper_connection_mixer.", false); };
  spec.mtp = {.layer = "mtp.layers.0.",
              .embedding_norm = "mtp.pre_fc_norm_embedding",
              .state_norm = "mtp.pre_fc_norm_hidden",
              .projection = "mtp.fc_embedding",
              .state_projection = "mtp.fc_hidden",
              .normalizes_together = true,
              .to_head = [&] { return connection("mtp.hyper_connection_mixer.", false); }};
  if (parts.weights.checkpoint().container() == Container::kGguf) {
    spec.mtp = joined_mtp(appended_mtp(config).layer);
    spec.mtp->normalizes_together = true;
    spec.mtp->to_head = [&, layer = spec.mtp->layer] { return connection(layer + "hyper_connection_mixer.", false); };
  }
  const std::vector<int> with_table = read_layer_list(config, "ple_layer_ids", 1);
  spec.memory = [&](int layer, const std::string& prefix) -> std::optional<NgramMemory> {
    const auto found = std::ranges::find(with_table, layer);
    if (found == with_table.end()) return std::nullopt;
    return build_ple(config, parts, layer, static_cast<int>(found - with_table.begin()), prefix + "ple.");
  };
  return build_decoder(config, parts, spec);
}

void complete_qwen4_exp_config(const Gguf& file, const Config& own, nlohmann::json& config) {
  complete_qwen_hybrid_config(file, own, config);
  std::vector<int> ratios = own.integers("attention.compress_ratios");
  std::erase(ratios, 0);
  if (ratios.empty() || std::ranges::count(ratios, ratios.front()) != std::ssize(ratios))
    own.refuse("attention.compress_ratios", "must give one ratio for all indexers; convert the model again");
  config["indexer_compress_ratio"] = ratios.front();
  if (!own.has("ple.layers")) return;
  for (const int layer : read_layer_list(own, "ple.layers")) config["ple_layer_ids"].push_back(layer + 1);
  complete_ngram_config(own, config);
  if (own.has("embedding_length_per_layer_input"))
    config["ple_embed_dim"] = own.number("embedding_length_per_layer_input") * own.numbers("ple.head_offsets").size();
}

}  // namespace

Family qwen4_exp_family() {
  Family family = qwen_hybrid_family({.architecture = "Qwen4ExpForConditionalGeneration",
                                      .other_architecture = "Qwen4ExpForCausalLM",
                                      .model_type = "qwen4_exp",
                                      .build = build_qwen4_exp},
                                     "qwen4exp");
  GgufDescription& gguf = family.gguf;
  gguf.keys.insert(gguf.keys.end(), {{"hc_count", "hyper_connection.count"},
                                     {"hc_lowrank", "hyper_connection.low_rank"},
                                     {"indexer_n_heads", "attention.indexer.head_count"},
                                     {"indexer_head_dim", "attention.indexer.key_length"},
                                     {"indexer_budget", "attention.indexer.top_k"},
                                     {"ngram_size", "ple.ngram_size"},
                                     {"heads_per_ngram", "ple.heads_per_ngram"},
                                     {"ple_conv_kernel_size", "ple.conv_kernel"},
                                     {"eos_token_id", "ple.eos_token_id"}});
  gguf.defaults = R"({"norm_topk_prob": true, "output_gate_type": "sigmoid"})";
  gguf.complete_config = complete_qwen4_exp_config;
  gguf.tensors = {{"model.hyper_connection_mixer.hc_norm", "output_hc_norm"},
                  {"model.hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
                  {"model.hyper_connection_mixer.input_mix_weight_up", "output_hc_up"}};
  gguf.layer_tensors.insert(gguf.layer_tensors.end(),
                            {{"attn_hyper_connection.hc_norm", "hc_attn_norm"},
                             {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down"},
                             {"attn_hyper_connection.input_mix_weight_up", "hc_attn_up"},
                             {"attn_hyper_connection.block_inject_weight", "hc_attn_inject"},
                             {"attn_hyper_connection.down_inject", "hc_attn_down_inject"},
                             {"mlp_hyper_connection.hc_norm", "hc_ffn_norm"},
                             {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"},
                             {"mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"},
                             {"mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"},
                             {"mlp_hyper_connection.down_inject", "hc_ffn_down_inject"},
                             {"hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"},
                             {"hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"},
                             {"hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"},
                             {"self_attn.indexer.q_proj", "indexer.q_proj"},
                             {"self_attn.indexer.k_proj", "indexer.k_proj"},
                             {"self_attn.indexer.q_layernorm", "indexer.q_norm"},
                             {"self_attn.indexer.k_layernorm", "indexer.k_norm"},
                             {"ple.key_proj", "ple_key"},
                             {"ple.value_proj", "ple_value"},
                             {"ple.norm_key", "ple_norm_key"},
                             {"ple.norm_query", "ple_norm_query"},
                             {"ple.norm_conv", "ple_norm_conv"},
                             {"ple.conv1d", "ple_conv1d"}});
  return family;
}

}  // namespace tandem
