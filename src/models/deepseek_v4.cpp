// DeepSeek-V4-Flash and -0731, under the official tensor names.

#include <climits>
#include <cmath>
#include <vector>

#include "layers/compressed_attention.h"
#include "layers/expert_sources.h"
#include "layers/hyper_connection.h"
#include "models/config_checks.h"
#include "models/model.h"
#include "models/quantization.h"

namespace tandem {
namespace {

struct Settings {
  int vocabulary = 0;
  int hidden = 0;
  std::vector<int> ratios;  // of each layer
  int hash_layers = 0;
  int rope_dim = 0;
  int experts = 0;
  StreamSpec streams;
  CompressedAttentionSpec attention;
  Router router;
  MlpSpec shared_expert;
  MlpSpec routed_expert;
};

std::vector<int> read_ratios(const Config& config) {
  const size_t layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  std::vector<int> ratios = config.integers("compress_ratios");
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

Settings read_settings(const Config& config) {
  require_text(config, "hidden_act", "silu");
  require_text(config, "scoring_func", "sqrtsoftplus");
  require_flag(config, "attention_bias", false);
  require_flag(config, "norm_topk_prob", true);
  require_flag(config, "tie_word_embeddings", false);
  require_integer(config, "hc_mult", kStreams);
  require_integer(config, "index_head_dim", kIndexHeadDim);
  require_integer(config, "n_shared_experts", 1);
  require_integer(config, "num_key_value_heads", 1);

  Settings settings;
  settings.vocabulary = config.integer("vocab_size", 1, kMaxVocabulary);
  settings.hidden = read_multiple(config, "hidden_size", kBlockColumns, kMaxWidth);
  settings.ratios = read_ratios(config);
  settings.hash_layers = config.integer("num_hash_layers", 0, kMaxLayers);
  settings.rope_dim = read_multiple(config, "qk_rope_head_dim", 64, kIndexHeadDim);
  settings.experts = config.integer("n_routed_experts", 1, kMaxExperts);
  const float epsilon = read_positive(config, "rms_norm_eps");
  Storage dense = read_storage(config, "attn");
  dense.deepseek_names = true;
  const int groups = config.integer("o_groups", 1, kMaxHeads);

  settings.streams = {settings.hidden, config.integer("hc_sinkhorn_iters", 1, 1000), read_positive(config, "hc_eps"),
                      epsilon};
  settings.attention = {.hidden = settings.hidden,
                        .heads = read_multiple(config, "num_attention_heads", groups, kMaxHeads),
                        .head_dim = read_multiple(config, "head_dim", 128, kMaxHeadDim),
                        .query_rank = read_multiple(config, "q_lora_rank", kBlockColumns, kMaxWidth),
                        .output_groups = groups,
                        .output_rank = read_multiple(config, "o_lora_rank", kBlockColumns, kMaxWidth),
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
  // Early uploads have FP4 experts but lack the key.
  if (config.text("expert_dtype", "fp4") == "fp4") settings.routed_expert.storage.format = Format::kMxfp4;
  return settings;
}

Moe build_moe(ModelParts& parts, const Settings& settings, int layer, const std::string& prefix) {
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
  DeepseekV4(const Config& config, const Settings& settings, ModelParts& parts)
      : vocabulary_(parts, "embed", "head", settings.vocabulary, settings.hidden),
        end_(parts, "hc_head_", "norm", settings.streams, kStreams),
        streams_(parts.workspace.declare("state", kStreams * settings.hidden)),
        block_input_(parts.workspace.declare("block input", settings.hidden)),
        block_output_(parts.workspace.declare("block output", settings.hidden)) {
    const Rotation window_only(parts.weights, plain_frequencies(settings.rope_dim, read_positive(config, "rope_theta")),
                               true);
    RopeFrequencies stretched =
        scaled_frequencies(settings.rope_dim, read_positive(config, "compress_rope_theta"), rope_section(config),
                           config.integer("max_position_embeddings", 1, INT_MAX));
    stretched.magnitude = 1;  // V4 takes YaRN's frequencies but not its magnitude
    const Rotation compressed(parts.weights, stretched, true);

    for (int index = 0; index < std::ssize(settings.ratios); ++index) {
      const std::string prefix = "layers." + std::to_string(index) + ".";
      CompressedAttentionSpec attention = settings.attention;
      attention.ratio = settings.ratios[index];
      layers_.push_back({{parts, prefix + "hc_attn_", prefix + "attn_norm", settings.streams, kHyperMixes},
                         {parts, prefix + "attn.", attention, attention.ratio > 0 ? compressed : window_only},
                         {parts, prefix + "hc_ffn_", prefix + "ffn_norm", settings.streams, kHyperMixes},
                         build_moe(parts, settings, index, prefix + "ffn.")});
    }
  }

  [[nodiscard]] Rows forward(const Pass& pass) const override {
    const Rows streams = streams_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    vocabulary_.embed(pass, 1, streams);
    for (const Layer& layer : layers_) {
      if (pass.abandoned()) break;
      layer.around_attention.collapse(pass, streams, x);
      layer.attention.forward(pass, x, y);
      pass.finish_block(y);
      layer.around_attention.expand(pass, streams, y);
      layer.around_moe.collapse(pass, streams, x);
      layer.moe.forward(pass, x, y);
      pass.finish_block(y);
      layer.around_moe.expand(pass, streams, y);
    }
    end_.collapse(pass, streams, x);
    return x;
  }

  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }

 private:
  struct Layer {
    StreamMixer around_attention;
    CompressedAttention attention;
    StreamMixer around_moe;
    Moe moe;
  };

  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
  StreamMixer end_;
  Activation streams_;
  Activation block_input_;
  Activation block_output_;
};

}  // namespace

std::unique_ptr<Model> build_deepseek_v4(const Config& config, ModelParts& parts) {
  return std::make_unique<DeepseekV4>(config, read_settings(config), parts);
}

}  // namespace tandem
