// Llama, and the mixtures of experts that keep its shape: Qwen3-MoE, OLMoE and Granite-MoE.

#include <algorithm>
#include <climits>
#include <cmath>
#include <functional>
#include <variant>
#include <vector>

#include "layers/feed_forward.h"
#include "layers/grouped_attention.h"
#include "models/config_checks.h"
#include "models/model.h"

namespace tandem {
namespace {

using FeedForward = std::variant<Mlp, Moe>;

// Where the members of the family differ. The defaults are Llama's.
struct Variant {
  QueryKeyNorm norm = QueryKeyNorm::kNone;
  double default_epsilon = 1e-6;
  float embedding_factor = 1;
  float residual_factor = 1;
  float logit_factor = 1;
  std::optional<float> attention_scale;
  std::function<FeedForward(int layer, const std::string& prefix)> feed_forward;
};

int read_hidden(const Config& config) { return read_multiple(config, "hidden_size", kBlockColumns, kMaxWidth); }

MlpSpec read_mlp(const Config& config, std::string_view width_key) {
  return {.hidden = read_hidden(config),
          .width = read_multiple(config, width_key, kBlockColumns, kMaxWidth),
          .storage = {read_dense_format(config)}};
}

// transformers writes either key, depending on its version.
int read_expert_count(const Config& config) {
  return config.integer(config.has("num_local_experts") ? "num_local_experts" : "num_experts", 1, kMaxExperts);
}

RouterSpec softmax_router(const Config& config, std::string module, bool normalize) {
  const int picks = config.integer("num_experts_per_tok", 1, std::min(kMaxPicks, read_expert_count(config)));
  return {std::move(module), {.score = RouterScore::kSoftmax, .picks = picks, .normalize = normalize}};
}

Mlp dense_mlp(const Config& config, ModelParts& parts, const std::string& prefix) {
  return {parts, prefix + "mlp.", read_mlp(config, "intermediate_size")};
}

Moe routed_mlp(const Config& config, ModelParts& parts, const std::string& prefix, std::string_view width_key) {
  return {parts, softmax_router(config, prefix + "mlp.gate", config.flag("norm_topk_prob", false)),
          find_experts(parts, prefix + "mlp.experts.", read_expert_count(config), read_mlp(config, width_key))};
}

GroupedAttentionSpec read_attention(const Config& config, const Variant& variant) {
  require_text(config, "hidden_act", "silu");
  require_flag(config, "attention_bias", false);
  require_flag(config, "mlp_bias", false);
  require_flag(config, "use_sliding_window", false);
  if (config.has("clip_qkv")) config.refuse("clip_qkv", "is not supported; choose another model");
  for (const Config& section : {config, rope_section(config)}) {
    if (section.number("partial_rotary_factor", 1) != 1) {
      section.refuse("partial_rotary_factor", "is not supported; choose another model");
    }
  }
  GroupedAttentionSpec spec{.hidden = read_hidden(config), .norm = variant.norm};
  spec.kv_heads =
      config.integer(config.has("num_key_value_heads") ? "num_key_value_heads" : "num_attention_heads", 1, kMaxHeads);
  spec.heads = read_multiple(config, "num_attention_heads", spec.kv_heads, kMaxHeads);
  spec.head_dim = read_multiple(config, "head_dim", 16, kMaxHeadDim, spec.hidden / spec.heads);
  spec.epsilon = read_positive(config, "rms_norm_eps", variant.default_epsilon);
  spec.scale = variant.attention_scale.value_or(1 / std::sqrt(static_cast<float>(spec.head_dim)));
  spec.storage = {read_dense_format(config)};
  return spec;
}

class GroupedQueryModel final : public Model {
 public:
  GroupedQueryModel(const Config& config, ModelParts& parts, const Variant& variant)
      : embedding_factor_(variant.embedding_factor), residual_factor_(variant.residual_factor) {
    const GroupedAttentionSpec attention = read_attention(config, variant);
    const int hidden = attention.hidden;
    const int vocabulary = config.integer("vocab_size", 1, kMaxVocabulary);
    DenseWeights& weights = parts.weights;
    epsilon_ = attention.epsilon;
    const bool tied = config.flag("tie_word_embeddings", false);
    const float embedding_gain = tied ? 1 : std::sqrt(static_cast<float>(hidden));
    embedding_ = &weights.matrix({{"model.embed_tokens", vocabulary, embedding_gain}}, hidden, {});
    head_ = tied ? embedding_ : &weights.matrix({{"lm_head", vocabulary}}, hidden, {});
    final_norm_ = weights.norm("model.norm", hidden, variant.logit_factor);
    state_ = parts.workspace.declare("state", hidden);
    block_input_ = parts.workspace.declare("block input", hidden);
    block_output_ = parts.workspace.declare("block output", hidden);

    const Config rope = rope_section(config);
    const double theta = read_positive(rope.has("rope_theta") ? rope : config, "rope_theta", 10000);
    const int positions = config.integer("max_position_embeddings", 1, INT_MAX);
    const Rotation rotation(weights, scaled_frequencies(attention.head_dim, theta, rope, positions), false);
    const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
    for (int index = 0; index < layers; ++index) {
      const std::string prefix = "model.layers." + std::to_string(index) + ".";
      layers_.push_back({weights.norm(prefix + "input_layernorm", hidden),
                         {parts, prefix + "self_attn.", attention, rotation},
                         weights.norm(prefix + "post_attention_layernorm", hidden),
                         variant.feed_forward(index, prefix)});
    }
  }

  [[nodiscard]] Rows forward(const Pass& pass) const override {
    Backend& backend = pass.backend;
    const Rows state = state_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    backend.embed(pass.step, *embedding_, embedding_factor_, state);
    for (const Layer& layer : layers_) {
      if (pass.abandoned()) break;
      backend.rms_norm(state, layer.attention_norm.get(), epsilon_, x);
      layer.attention.forward(pass, x, y);
      backend.add_scaled(y, residual_factor_, state);
      backend.rms_norm(state, layer.feed_forward_norm.get(), epsilon_, x);
      std::visit([&](const auto& block) { block.forward(pass, x, y); }, layer.feed_forward);
      backend.add_scaled(y, residual_factor_, state);
    }
    backend.rms_norm(state, final_norm_.get(), epsilon_, x);
    return x;
  }

  [[nodiscard]] const Matrix& embedding() const override { return *embedding_; }
  [[nodiscard]] const Matrix& head() const override { return *head_; }
  [[nodiscard]] Leftover judge_leftover(const std::string& tensor) const override {
    return tensor == "lm_head.weight" || tensor.ends_with("rotary_emb.inv_freq") ? Leftover::kRedundant
                                                                                 : Leftover::kUnknown;
  }

 private:
  struct Layer {
    DeviceArray<const float> attention_norm;
    GroupedAttention attention;
    DeviceArray<const float> feed_forward_norm;
    FeedForward feed_forward;
  };

  float embedding_factor_;
  float residual_factor_;
  float epsilon_;
  const Matrix* embedding_;
  const Matrix* head_;
  std::vector<Layer> layers_;
  DeviceArray<const float> final_norm_;  // times the logits' factor
  Activation state_;
  Activation block_input_;
  Activation block_output_;
};

}  // namespace

std::unique_ptr<Model> build_llama(const Config& config, ModelParts& parts) {
  Variant variant;
  variant.feed_forward = [&](int /*layer*/, const std::string& prefix) { return dense_mlp(config, parts, prefix); };
  return std::make_unique<GroupedQueryModel>(config, parts, variant);
}

std::unique_ptr<Model> build_qwen3_moe(const Config& config, ModelParts& parts) {
  const std::vector<int> dense_layers = config.integers("mlp_only_layers");
  const int period = config.integer("decoder_sparse_step", 1, INT_MAX, 1);
  Variant variant{.norm = QueryKeyNorm::kPerHead};
  variant.feed_forward = [&](int layer, const std::string& prefix) -> FeedForward {
    if (std::ranges::count(dense_layers, layer) > 0 || (layer + 1) % period != 0)
      return dense_mlp(config, parts, prefix);
    return routed_mlp(config, parts, prefix, "moe_intermediate_size");
  };
  return std::make_unique<GroupedQueryModel>(config, parts, variant);
}

std::unique_ptr<Model> build_olmoe(const Config& config, ModelParts& parts) {
  Variant variant{.norm = QueryKeyNorm::kAcrossHeads, .default_epsilon = 1e-5};
  variant.feed_forward = [&](int /*layer*/, const std::string& prefix) {
    return routed_mlp(config, parts, prefix, "intermediate_size");
  };
  return std::make_unique<GroupedQueryModel>(config, parts, variant);
}

std::unique_ptr<Model> build_granite_moe(const Config& config, ModelParts& parts) {
  Variant variant{.embedding_factor = read_positive(config, "embedding_multiplier", 1),
                  .residual_factor = read_positive(config, "residual_multiplier", 1),
                  .logit_factor = 1 / read_positive(config, "logits_scaling", 1),
                  .attention_scale = read_positive(config, "attention_multiplier", 1)};
  variant.feed_forward = [&](int /*layer*/, const std::string& prefix) {
    const std::string moe = prefix + "block_sparse_moe.";
    return Moe(parts, softmax_router(config, moe + "router.layer", true),
               find_stacked_experts(parts, moe, "input_linear", "output_linear", read_expert_count(config),
                                    read_mlp(config, "intermediate_size")));
  };
  return std::make_unique<GroupedQueryModel>(config, parts, variant);
}

}  // namespace tandem
