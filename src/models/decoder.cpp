#include "models/decoder.h"

#include <optional>
#include <vector>

#include "models/config_checks.h"

namespace tandem {
namespace {

// A head of its own wins over tie_word_embeddings, as in transformers. Fine-tuning can untie it and leave the flag set.
std::optional<std::string> lm_head_module_of(const Config& config, const ModelParts& parts) {
  const bool tied = config.flag("tie_word_embeddings", false) && !parts.weights.checkpoint().contains("lm_head.weight");
  return tied ? std::nullopt : std::optional<std::string>("lm_head");
}

class Decoder final : public Model {
 public:
  Decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec)
      : embedding_factor_(spec.embedding_factor),
        residual_factor_(spec.residual_factor),
        epsilon_(spec.epsilon),
        vocabulary_(parts, "model.embed_tokens", lm_head_module_of(config, parts),
                    config.integer("vocab_size", 1, kMaxVocabulary), read_hidden(config)) {
    require_text(config, "hidden_act", "silu");
    const int hidden = read_hidden(config);
    DenseWeights& weights = parts.weights;
    final_norm_ = weights.norm("model.norm", hidden, spec.norm_dtype, spec.logit_factor);
    state_ = parts.workspace.declare_carried("state", hidden);
    block_input_ = parts.workspace.declare_carried("block input", hidden);
    guess_input_ = parts.workspace.declare_short("guess input", hidden);
    block_output_ = parts.workspace.declare("block output", hidden);

    const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
    for (int index = 0; index < layers; ++index) {
      const std::string prefix = "model.layers." + std::to_string(index) + ".";
      layers_.push_back({weights.norm(prefix + "input_layernorm", hidden, spec.norm_dtype),
                         spec.attention(index, prefix),
                         weights.norm(prefix + "post_attention_layernorm", hidden, spec.norm_dtype),
                         spec.feed_forward(index, prefix)});
    }
  }

  void embed(const Pass& pass) const override {
    vocabulary_.embed(pass, embedding_factor_, state_(pass.step));
    pass.backend.rms_norm(state_(pass.step), layers_.front().attention_norm.get(), epsilon_, block_input_(pass.step));
  }

  void run_layer(const Pass& pass, int index) const override {
    Backend& backend = pass.backend;
    const Rows state = state_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    const Layer& layer = layers_[index];
    layer.attention->forward(pass, x, y);
    pass.finish_block(y);
    backend.add_and_norm(y, residual_factor_, state, layer.feed_forward_norm.get(), epsilon_, x);
    pass.mark(Branch::kGuess);
    layer.feed_forward->forward(pass, x, y);
    const Layer* next = index + 1 < layers() ? &layers_[index + 1] : nullptr;
    if (next != nullptr && next->feed_forward->wants_to_guess(pass)) {
      pass.guess([&] {
        backend.rms_norm(state, next->feed_forward_norm.get(), epsilon_, guess_input_(pass.step));
        next->feed_forward->guess(pass, guess_input_(pass.step));
      });
    }
    pass.finish_block(y);
    backend.add_and_norm(y, residual_factor_, state, (next != nullptr ? next->attention_norm : final_norm_).get(),
                         epsilon_, x);
  }

  [[nodiscard]] Rows finish(const Pass& pass) const override { return block_input_(pass.step); }

  [[nodiscard]] int layers() const override { return static_cast<int>(layers_.size()); }
  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }

 private:
  struct Layer {
    DeviceArray<const float> attention_norm;
    std::unique_ptr<Block> attention;
    DeviceArray<const float> feed_forward_norm;
    std::unique_ptr<Block> feed_forward;
  };

  float embedding_factor_;
  float residual_factor_;
  float epsilon_;
  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
  DeviceArray<const float> final_norm_;  // multiplied by logit_factor at load time
  Activation state_;                     // the residual, [tokens, hidden] like the others
  Activation block_input_;
  Activation guess_input_;
  Activation block_output_;
};

}  // namespace

std::unique_ptr<Model> build_decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec) {
  return std::make_unique<Decoder>(config, parts, spec);
}

}  // namespace tandem
