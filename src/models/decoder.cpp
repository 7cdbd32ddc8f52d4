#include "models/decoder.h"

#include <vector>

#include "models/config_checks.h"

namespace tandem {
namespace {

class Decoder final : public Model {
 public:
  Decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec)
      : embedding_factor_(spec.embedding_factor),
        residual_factor_(spec.residual_factor),
        epsilon_(spec.epsilon),
        vocabulary_(parts, "model.embed_tokens",
                    config.flag("tie_word_embeddings", false) ? std::nullopt : std::optional("lm_head"),
                    config.integer("vocab_size", 1, kMaxVocabulary), read_hidden(config)) {
    require_text(config, "hidden_act", "silu");
    const int hidden = read_hidden(config);
    DenseWeights& weights = parts.weights;
    final_norm_ = weights.norm("model.norm", hidden, spec.norm_dtype, spec.logit_factor);
    state_ = parts.workspace.declare("state", hidden);
    block_input_ = parts.workspace.declare("block input", hidden);
    block_output_ = parts.workspace.declare("block output", hidden);

    const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
    for (int index = 0; index < layers; ++index) {
      const std::string prefix = "model.layers." + std::to_string(index) + ".";
      layers_.push_back({weights.norm(prefix + "input_layernorm", hidden, spec.norm_dtype),
                         spec.attention(prefix + "self_attn."),
                         weights.norm(prefix + "post_attention_layernorm", hidden, spec.norm_dtype),
                         spec.feed_forward(index, prefix)});
    }
  }

  [[nodiscard]] Rows forward(const Pass& pass) const override {
    Backend& backend = pass.backend;
    const Rows state = state_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    const auto add_block = [&](const DeviceArray<const float>& norm, const auto& blocks) {
      backend.rms_norm(state, norm.get(), epsilon_, x);
      std::visit([&](const auto& block) { block.forward(pass, x, y); }, blocks);
      pass.finish_block(y);
      backend.add_scaled(y, residual_factor_, state);
    };
    vocabulary_.embed(pass, embedding_factor_, state);
    for (const Layer& layer : layers_) {
      if (pass.abandoned()) break;
      add_block(layer.attention_norm, layer.attention);
      add_block(layer.feed_forward_norm, layer.feed_forward);
    }
    backend.rms_norm(state, final_norm_.get(), epsilon_, x);
    return x;
  }

  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }

 private:
  struct Layer {
    DeviceArray<const float> attention_norm;
    AttentionBlock attention;
    DeviceArray<const float> feed_forward_norm;
    FeedForward feed_forward;
  };

  float embedding_factor_;
  float residual_factor_;
  float epsilon_;
  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
  DeviceArray<const float> final_norm_;  // times the logits' factor
  Activation state_;
  Activation block_input_;
  Activation block_output_;
};

}  // namespace

std::unique_ptr<Model> build_decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec) {
  return std::make_unique<Decoder>(config, parts, spec);
}

}  // namespace tandem
