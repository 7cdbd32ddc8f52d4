#include "models/compressed_decoder.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/strings.h"
#include "models/blocks.h"
#include "models/config_checks.h"
#include "models/quantization.h"
#include "models/rope_config.h"

namespace tandem {
namespace {

// V4 takes YaRN's frequencies, but was trained without its factor on cos and sin.
RopeFrequencies read_v4_frequencies(const Config& config, const Config& section, double theta) {
  for (const char* key : {"attention_factor", "attn_factor"}) {
    if (section.number(key, 1) != 1) section.refuse(key, "must be 1 in DeepSeek-V4; use the official config");
  }
  if (section.has("frequency_divisors")) section.refuse_unknown("frequency_divisors");
  const int head_dim = config.integer("head_dim", 1, kMaxHeadDim);
  const int rotated = read_rotated_dimensions(config, section, "qk_rope_head_dim", head_dim, 64.0 / head_dim);
  if (rotated % 64 != 0 || rotated > kIndexHeadDim) config.refuse("qk_rope_head_dim", "must be 64 or 128");
  RopeFrequencies frequencies = read_frequencies(config, section, rotated, theta);
  frequencies.magnitude = 1;
  return frequencies;
}

// transformers writes the two RoPEs as the sections "main" and "compress". The official config has one flat section,
// whose scaling is for the compressed layers only.
std::pair<Rotation, Rotation> read_ropes(const Config& config, DenseWeights& weights) {
  const Config for_all_layers = rope_section(config, "main").only("rope_theta partial_rotary_factor");
  const Config main = typed_rope_section(config, "main").updated(for_all_layers);
  const Rotation window_only(weights, read_v4_frequencies(config, main, read_positive(main, "rope_theta")),
                             /*adjacent=*/true);

  const Config typed = typed_rope_section(config, "compress");
  const float theta =
      typed.has("rope_theta") ? read_positive(typed, "rope_theta") : read_positive(config, "compress_rope_theta");
  if (read_positive(config, "compress_rope_theta", theta) != theta)
    typed.refuse("rope_theta", "contradicts compress_rope_theta; correct one of them");
  return {window_only,
          {weights, read_v4_frequencies(config, rope_section(config, "compress"), theta), /*adjacent=*/true}};
}

Format read_expert_format(const Config& config) {
  // Early uploads have FP4 experts but lack the key, and ModelOpt's NVFP4 releases leave it as it was.
  const std::string dtype =
      config.text("expert_dtype", config.section("quantization_config").text("expert_dtype", "fp4"));
  if (!is_among(dtype, "fp4 fp8 bf16")) config.refuse("expert_dtype", "must be fp4, fp8 or bf16; use another release");
  const Format quantized = read_storage(config, {}).format;
  return dtype == "fp4" && quantized != Format::kNvfp4 ? Format::kMxfp4 : quantized;
}

std::unique_ptr<Block> build_v4_moe(const Config& config, ModelParts& parts, const Storage& dense, int layer,
                                    bool hashed, const std::string& prefix) {
  const int experts = config.integer("n_routed_experts", 1, kMaxExperts);
  RouterSpec router{prefix + "gate",
                    {.score = RouterScore::kSqrtSoftplus,
                     .picks = config.integer("num_experts_per_tok", 1, std::min(kMaxPicks, experts)),
                     .normalize = true,
                     .scale = read_positive(config, "routed_scaling_factor")}};
  if (hashed) {
    router.picks_by_token = parts.weights.ids(prefix + "gate.tid2eid", config.integer("vocab_size", 1, kMaxVocabulary),
                                              router.rule.picks, experts);
  } else {
    router.bias = parts.weights.floats({prefix + "gate.bias", "F32", {experts}, TensorSpec::Fill::kCentred, 0.001F});
  }
  const auto limit = static_cast<float>(config.number("swiglu_limit"));
  const MlpSpec shared{.hidden = read_hidden(config),
                       .width = read_multiple(config, "moe_intermediate_size", kBlockColumns, kMaxWidth),
                       .swiglu_limit = limit > 0 ? limit : INFINITY,
                       .storage = dense,
                       .gate = "w1",
                       .up = "w3",
                       .down = "w2"};
  MlpSpec routed = shared;
  routed.storage.format = read_expert_format(config);
  return std::make_unique<Moe>(parts, router, find_experts(parts, {layer, prefix + "experts."}, experts, routed),
                               Mlp(parts, prefix + "shared_experts.", shared));
}

}  // namespace

CompressedAttentionSpec read_compressed_attention(const Config& config) {
  require_flag(config, "attention_bias", false);
  require_integer(config, "index_head_dim", kIndexHeadDim);
  require_integer(config, "num_key_value_heads", 1);
  Storage storage = read_storage(config, "attn");
  storage.deepseek_names = true;
  const int groups = config.integer("o_groups", 1, kMaxHeads);
  return {.hidden = read_multiple(config, "hidden_size", kBlockColumns, kMaxWidth),
          .heads = read_multiple(config, "num_attention_heads", groups, kMaxHeads),
          .head_dim = read_multiple(config, "head_dim", 128, kMaxHeadDim),
          .q_lora_rank = read_multiple(config, "q_lora_rank", kBlockColumns, kMaxWidth),
          .output_groups = groups,
          .o_lora_rank = read_multiple(config, "o_lora_rank", kBlockColumns, kMaxWidth),
          .window = config.integer("sliding_window", 1, kMaxWidth),
          .epsilon = read_positive(config, "rms_norm_eps"),
          .storage = storage,
          .entries = {.index_heads = config.integer("index_n_heads", 1, kMaxIndexHeads),
                      .index_keep = config.integer("index_topk", 1, kMaxWidth)}};
}

std::vector<int> ratios_of_layers(const Config& config, std::vector<int> ratios) {
  const size_t layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  if (ratios.size() < layers)
    config.refuse("compress_ratios", "needs an entry for each layer; use the official config");
  ratios.resize(layers);
  return ratios;
}

DecoderSpec compressed_decoder(const Config& config, ModelParts& parts, std::vector<CompressedAttentionSpec> by_layer,
                               int hash_layers) {
  require_text(config, "scoring_func", "sqrtsoftplus");
  require_flag(config, "norm_topk_prob", true);
  require_flag(config, "tie_word_embeddings", false);
  require_integer(config, "n_shared_experts", 1);
  DecoderSpec spec{.embedding = "embed", .lm_head = "head", .layers = "layers."};
  spec.feed_forward = [&config, &parts, hash_layers, dense = by_layer[0].storage](int layer,
                                                                                  const std::string& prefix) {
    return build_v4_moe(config, parts, dense, layer, layer < hash_layers, prefix + "ffn.");
  };
  spec.attention = [&parts, by_layer = std::move(by_layer), ropes = read_ropes(config, parts.weights),
                    latest = EntryCaches()](int layer, const std::string& prefix) mutable {
    const CompressedAttentionSpec& own = by_layer[layer];
    return std::make_unique<CompressedAttention>(parts, prefix + "attn.", own,
                                                 own.entries.ratio > 0 ? ropes.second : ropes.first, latest);
  };
  return spec;
}

void complete_compressed_config(const Gguf& /*file*/, const Config& own, nlohmann::json& config) {
  config["compress_ratios"] = own.integers("attention.compress_ratios");
  config["swiglu_limit"] = read_gguf_swiglu_limit(own);
  // ik_llama.cpp's converter leaves out the YaRN keys. Naming the type has the file refused until they are given.
  if (!own.has("rope.scaling.type")) config["rope_scaling"]["rope_type"] = "yarn";
  // Some converters repeat one of the two thetas here.
  if (const double theta = own.number("rope.freq_base_swa", 0);
      theta != 0 && theta != config["rope_theta"] && theta != config["compress_rope_theta"])
    own.refuse("rope.freq_base_swa", "is neither of DeepSeek-V4's two thetas; convert the model again");
}

Family compressed_family() {
  GgufDescription gguf{.keys = {{"qk_rope_head_dim", "rope.dimension_count"},
                                {"compress_rope_theta", "attention.compress_rope_freq_base"},
                                {"q_lora_rank", "attention.q_lora_rank"},
                                {"sliding_window", "attention.sliding_window"},
                                {"o_groups", "attention.output_group_count"},
                                {"o_lora_rank", "attention.output_lora_rank"},
                                {"index_n_heads", "attention.indexer.head_count"},
                                {"index_head_dim", "attention.indexer.key_length"},
                                {"index_topk", "attention.indexer.top_k"}},
                       .complete_config = complete_compressed_config,
                       .tensors = {{"embed", "token_embd"},
                                   {"norm", "output_norm"},
                                   {"head", "output"},
                                   {"mtp.0.main_proj", "fc"},
                                   {"mtp.0.main_norm", "enc.output_norm"},
                                   {"markov_head.markov_w1", "markov_w1"},
                                   {"markov_head.markov_w2", "markov_w2"},
                                   {"markov_head.embed", "markov_w1"},
                                   {"markov_head.head", "markov_w2"}},
                       .layer_tensors = {{"attn_norm", "attn_norm"},
                                         {"ffn_norm", "ffn_norm"},
                                         {"attn.attn_sink", "attn_sinks.weight"},
                                         {"attn.wq_a", "attn_q_a"},
                                         {"attn.wq_b", "attn_q_b"},
                                         {"attn.q_norm", "attn_q_a_norm"},
                                         {"attn.wkv", "attn_kv"},
                                         {"attn.kv_norm", "attn_kv_a_norm"},
                                         {"attn.wo_a", "attn_output_a"},
                                         {"attn.wo_b", "attn_output_b"},
                                         {"attn.compressor.wkv", "attn_compressor_kv"},
                                         {"attn.compressor.wgate", "attn_compressor_gate"},
                                         {"attn.compressor.norm", "attn_compressor_norm"},
                                         {"attn.indexer.wq_b", "indexer.attn_q_b"},
                                         {"attn.indexer.weights_proj", "indexer.proj"},
                                         {"ffn.gate", "ffn_gate_inp"},
                                         {"ffn.gate.bias", "exp_probs_b.bias"},
                                         {"ffn.shared_experts.w1", "ffn_gate_shexp"},
                                         {"ffn.shared_experts.w3", "ffn_up_shexp"},
                                         {"ffn.shared_experts.w2", "ffn_down_shexp"}}};
  describe_hyper_connections(gguf);
  return {.rope_keys = "qk_rope_head_dim compress_rope_theta", .gguf = gguf, .skipped = {.draft_prefixes = {"mtp."}}};
}

}  // namespace tandem
