// DeepSeek-V4-Flash and -0731, under the official tensor names. Hyper-connections take the place of the residual, so
// it has its own Model rather than the usual decoder's.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/strings.h"
#include "layers/compressed_attention.h"
#include "layers/expert_sources.h"
#include "layers/hyper_connection.h"
#include "models/config_checks.h"
#include "models/family.h"
#include "models/quantization.h"
#include "models/rope_config.h"

namespace tandem {
namespace {

struct V4Settings {
  int vocabulary = 0;
  int hidden = 0;
  std::vector<int> ratios;          // tokens per compressed entry, for each layer; 0 where it has only its window
  int hash_layers = 0;              // the first layers, whose experts are chosen by token id
  RopeFrequencies window_rope;      // of the layers with ratio 0
  RopeFrequencies compressed_rope;  // of the others
  int experts = 0;
  HyperConnectionSpec residuals;
  CompressedAttentionSpec attention;
  Router router;
  MlpSpec shared_expert;
  MlpSpec routed_expert;
};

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

std::vector<int> read_ratios(const Config& config) {
  const size_t layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  std::vector<int> ratios =
      config.has("compress_ratios") ? config.integers("compress_ratios") : ratios_of_layer_types(config);
  if (ratios.size() < layers)
    config.refuse("compress_ratios", "needs an entry for each layer; use the official config");
  ratios.resize(layers);  // the rest belong to the drafts
  for (const int ratio : ratios) {
    if (ratio != 0 && ratio != kIndexedRatio && ratio != kPageTokens) {
      config.refuse("compress_ratios", "may hold only 0, 4 and 128");
    }
  }
  return ratios;
}

int read_hash_layers(const Config& config) {
  const std::vector<std::string> types = config.texts("mlp_layer_types");
  const auto listed = static_cast<int>(std::ranges::count(types, "hash_moe"));
  return config.integer("num_hash_layers", 0, kMaxLayers, types.empty() ? std::nullopt : std::optional(listed));
}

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
void read_ropes(const Config& config, V4Settings& settings) {
  const Config for_all_layers = rope_section(config, "main").only("rope_theta partial_rotary_factor");
  const Config main = typed_rope_section(config, "main").updated(for_all_layers);
  settings.window_rope = read_v4_frequencies(config, main, read_positive(main, "rope_theta"));

  const Config typed = typed_rope_section(config, "compress");
  const float theta =
      typed.has("rope_theta") ? read_positive(typed, "rope_theta") : read_positive(config, "compress_rope_theta");
  if (read_positive(config, "compress_rope_theta", theta) != theta)
    typed.refuse("rope_theta", "contradicts compress_rope_theta; correct one of them");
  settings.compressed_rope = read_v4_frequencies(config, rope_section(config, "compress"), theta);
}

Format read_expert_format(const Config& config) {
  // Early uploads have FP4 experts but lack the key, and ModelOpt's NVFP4 releases leave it as it was.
  const std::string dtype = config.text("expert_dtype", "fp4");
  if (!is_among(dtype, "fp4 fp8 bf16")) config.refuse("expert_dtype", "must be fp4, fp8 or bf16; use another release");
  const Format quantized = read_storage(config, {}).format;
  return dtype == "fp4" && quantized != Format::kNvfp4 ? Format::kMxfp4 : quantized;
}

V4Settings read_settings(const Config& config) {
  require_text(config, "hidden_act", "silu");
  require_text(config, "scoring_func", "sqrtsoftplus");
  require_flag(config, "attention_bias", false);
  require_flag(config, "norm_topk_prob", true);
  require_flag(config, "tie_word_embeddings", false);
  require_integer(config, "hc_mult", kResiduals);
  require_integer(config, "index_head_dim", kIndexHeadDim);
  require_integer(config, "n_shared_experts", 1);
  require_integer(config, "num_key_value_heads", 1);

  V4Settings settings;
  settings.vocabulary = config.integer("vocab_size", 1, kMaxVocabulary);
  settings.hidden = read_multiple(config, "hidden_size", kBlockColumns, kMaxWidth);
  settings.ratios = read_ratios(config);
  settings.hash_layers = read_hash_layers(config);
  read_ropes(config, settings);
  settings.experts = config.integer("n_routed_experts", 1, kMaxExperts);
  const float epsilon = read_positive(config, "rms_norm_eps");
  Storage dense = read_storage(config, "attn");
  dense.deepseek_names = true;
  const int groups = config.integer("o_groups", 1, kMaxHeads);

  settings.residuals = {settings.hidden, config.integer("hc_sinkhorn_iters", 1, 1000), read_positive(config, "hc_eps"),
                        epsilon};
  settings.attention = {.hidden = settings.hidden,
                        .heads = read_multiple(config, "num_attention_heads", groups, kMaxHeads),
                        .head_dim = read_multiple(config, "head_dim", 128, kMaxHeadDim),
                        .q_lora_rank = read_multiple(config, "q_lora_rank", kBlockColumns, kMaxWidth),
                        .output_groups = groups,
                        .o_lora_rank = read_multiple(config, "o_lora_rank", kBlockColumns, kMaxWidth),
                        .window = config.integer("sliding_window", 1, kMaxWidth),
                        .index_heads = config.integer("index_n_heads", 1, kMaxIndexHeads),
                        .index_keep = config.integer("index_topk", 1, kMaxWidth),
                        .epsilon = epsilon,
                        .storage = dense};
  settings.router = {.score = RouterScore::kSqrtSoftplus,
                     .picks = config.integer("num_experts_per_tok", 1, std::min(kMaxPicks, settings.experts)),
                     .normalize = true,
                     .scale = read_positive(config, "routed_scaling_factor")};
  const auto limit = static_cast<float>(config.number("swiglu_limit"));
  settings.shared_expert = {.hidden = settings.hidden,
                            .width = read_multiple(config, "moe_intermediate_size", kBlockColumns, kMaxWidth),
                            .swiglu_limit = limit > 0 ? limit : INFINITY,
                            .storage = dense,
                            .gate = "w1",
                            .up = "w3",
                            .down = "w2"};
  settings.routed_expert = settings.shared_expert;
  settings.routed_expert.storage.format = read_expert_format(config);
  return settings;
}

Moe build_moe(ModelParts& parts, const V4Settings& settings, int layer, const std::string& prefix) {
  RouterSpec router{prefix + "gate", settings.router};
  if (layer < settings.hash_layers) {
    router.picks_by_token =
        parts.weights.ids(prefix + "gate.tid2eid", settings.vocabulary, settings.router.picks, settings.experts);
  } else {
    router.bias =
        parts.weights.floats({prefix + "gate.bias", "F32", {settings.experts}, TensorSpec::Fill::kCentred, 0.001F});
  }
  return {parts, router, find_experts(parts, {layer, prefix + "experts."}, settings.experts, settings.routed_expert),
          Mlp(parts, prefix + "shared_experts.", settings.shared_expert)};
}

class DeepseekV4 final : public Model {
 public:
  DeepseekV4(const V4Settings& settings, ModelParts& parts)
      : vocabulary_(parts, "embed", "head", settings.vocabulary, settings.hidden),
        end_(parts, "hc_head_", "norm", settings.residuals, kResiduals),
        residuals_(parts.workspace.declare_carried("state", kResiduals * settings.hidden)),
        block_input_(parts.workspace.declare_carried("block input", settings.hidden)),
        guess_input_(parts.workspace.declare_short("guess input", settings.hidden)),
        block_output_(parts.workspace.declare("block output", settings.hidden)) {
    const Rotation window_only(parts.weights, settings.window_rope, /*adjacent=*/true);
    const Rotation compressed(parts.weights, settings.compressed_rope, /*adjacent=*/true);

    for (int index = 0; index < std::ssize(settings.ratios); ++index) {
      const std::string prefix = "layers." + std::to_string(index) + ".";
      CompressedAttentionSpec attention = settings.attention;
      attention.ratio = settings.ratios[index];
      layers_.push_back({{parts, prefix + "hc_attn_", prefix + "attn_norm", settings.residuals, kHyperMixes},
                         {parts, prefix + "attn.", attention, attention.ratio > 0 ? compressed : window_only},
                         {parts, prefix + "hc_ffn_", prefix + "ffn_norm", settings.residuals, kHyperMixes},
                         build_moe(parts, settings, index, prefix + "ffn.")});
    }
  }

  void embed(const Pass& pass) const override {
    vocabulary_.embed(pass, 1, residuals_(pass.step));
    layers_.front().around_attention.advance(pass, {}, residuals_(pass.step), block_input_(pass.step));
  }

  void run_layer(const Pass& pass, int index) const override {
    const Layer& layer = layers_[index];
    const Rows residuals = residuals_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    layer.attention.forward(pass, x, y);
    pass.finish_block(y);
    layer.around_moe.advance(pass, y, residuals, x);
    pass.mark(Branch::kGuess);
    layer.moe.forward(pass, x, y);
    const Layer* next = index + 1 < layers() ? &layers_[index + 1] : nullptr;
    if (next != nullptr && next->moe.wants_to_guess(pass)) {
      pass.guess([&] {
        next->around_moe.preview(pass, residuals, guess_input_(pass.step));
        next->moe.guess(pass, guess_input_(pass.step));
      });
    }
    pass.finish_block(y);
    (next != nullptr ? next->around_attention : end_).advance(pass, y, residuals, x);
  }

  [[nodiscard]] Rows finish(const Pass& pass) const override { return block_input_(pass.step); }

  [[nodiscard]] int layers() const override { return static_cast<int>(layers_.size()); }
  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }

 private:
  struct Layer {
    HyperMixer around_attention;
    CompressedAttention attention;
    HyperMixer around_moe;
    Moe moe;
  };

  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
  HyperMixer end_;
  Activation residuals_;  // the residual, [tokens, kResiduals * hidden]
  Activation block_input_;
  Activation guess_input_;
  Activation block_output_;
};

std::unique_ptr<Model> build_deepseek_v4(const Config& config, ModelParts& parts) {
  return std::make_unique<DeepseekV4>(read_settings(config), parts);
}

void complete_v4_config(const Gguf& /*file*/, const Config& own, nlohmann::json& config) {
  config["compress_ratios"] = own.integers("attention.compress_ratios");
  // GGUF has a limit for each layer and kind of expert.
  std::vector<double> limits = own.numbers("swiglu_clamp_exp");
  std::ranges::copy(own.numbers("swiglu_clamp_shexp"), std::back_inserter(limits));
  if (limits.empty() || std::ranges::count(limits, limits.front()) != std::ssize(limits))
    own.refuse("swiglu_clamp_exp", "must give one limit for all experts; convert the model again");
  config["swiglu_limit"] = limits.front();
  // ik_llama.cpp's converter leaves out the YaRN keys. Naming the type has the file refused until they are given.
  if (!own.has("rope.scaling.type")) config["rope_scaling"]["rope_type"] = "yarn";
  // Some converters repeat one of the two thetas here.
  if (const double theta = own.number("rope.freq_base_swa", 0);
      theta != 0 && theta != config["rope_theta"] && theta != config["compress_rope_theta"])
    own.refuse("rope.freq_base_swa", "is neither of DeepSeek-V4's two thetas; convert the model again");
}

GgufDescription describe_v4_gguf() {
  return {.architecture = "deepseek4",
          .keys = {{"qk_rope_head_dim", "rope.dimension_count"},
                   {"compress_rope_theta", "attention.compress_rope_freq_base"},
                   {"q_lora_rank", "attention.q_lora_rank"},
                   {"sliding_window", "attention.sliding_window"},
                   {"o_groups", "attention.output_group_count"},
                   {"o_lora_rank", "attention.output_lora_rank"},
                   {"index_n_heads", "attention.indexer.head_count"},
                   {"index_head_dim", "attention.indexer.key_length"},
                   {"index_topk", "attention.indexer.top_k"},
                   {"num_hash_layers", "hash_layer_count"},
                   {"hc_mult", "hyper_connection.count"},
                   {"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"},
                   {"hc_eps", "hyper_connection.epsilon"}},
          .complete_config = complete_v4_config,
          .tensors = {{"embed", "token_embd"},
                      {"norm", "output_norm"},
                      {"head", "output"},
                      {"hc_head_fn", "output_hc_fn.weight"},
                      {"hc_head_base", "output_hc_base.weight"},
                      {"hc_head_scale", "output_hc_scale.weight"}},
          .layer_tensors = {{"attn_norm", "attn_norm"},
                            {"ffn_norm", "ffn_norm"},
                            {"hc_attn_fn", "hc_attn_fn.weight"},
                            {"hc_attn_base", "hc_attn_base.weight"},
                            {"hc_attn_scale", "hc_attn_scale.weight"},
                            {"hc_ffn_fn", "hc_ffn_fn.weight"},
                            {"hc_ffn_base", "hc_ffn_base.weight"},
                            {"hc_ffn_scale", "hc_ffn_scale.weight"},
                            {"attn.attn_sink", "attn_sinks.weight"},
                            {"attn.wq_a", "attn_q_a"},
                            {"attn.wq_b", "attn_q_b"},
                            {"attn.q_norm", "attn_q_a_norm"},
                            {"attn.wkv", "attn_kv"},
                            {"attn.kv_norm", "attn_kv_a_norm"},
                            {"attn.wo_a", "attn_output_a"},
                            {"attn.wo_b", "attn_output_b"},
                            {"attn.compressor.ape", "attn_compressor_ape.weight"},
                            {"attn.compressor.wkv", "attn_compressor_kv"},
                            {"attn.compressor.wgate", "attn_compressor_gate"},
                            {"attn.compressor.norm", "attn_compressor_norm"},
                            {"attn.indexer.wq_b", "indexer.attn_q_b"},
                            {"attn.indexer.weights_proj", "indexer.proj"},
                            {"attn.indexer.compressor.ape", "indexer_compressor_ape.weight"},
                            {"attn.indexer.compressor.wkv", "indexer_compressor_kv"},
                            {"attn.indexer.compressor.wgate", "indexer_compressor_gate"},
                            {"attn.indexer.compressor.norm", "indexer_compressor_norm"},
                            {"ffn.gate", "ffn_gate_inp"},
                            {"ffn.gate.bias", "exp_probs_b.bias"},
                            {"ffn.gate.tid2eid", "ffn_gate_tid2eid.weight"},
                            {"ffn.shared_experts.w1", "ffn_gate_shexp"},
                            {"ffn.shared_experts.w3", "ffn_up_shexp"},
                            {"ffn.shared_experts.w2", "ffn_down_shexp"}}};
}

}  // namespace

Family deepseek_v4_family() {
  return {.architecture = "DeepseekV4ForCausalLM",
          .model_type = "deepseek_v4",
          .build = build_deepseek_v4,
          .rope_keys = "qk_rope_head_dim compress_rope_theta",
          .gguf = describe_v4_gguf(),
          .skipped = {.draft_prefixes = {"mtp."}}};
}

}  // namespace tandem
