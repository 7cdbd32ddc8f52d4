#include "models/decoder.h"

#include <optional>
#include <vector>

#include "models/config_checks.h"
#include "models/mtp.h"

namespace tandem {
namespace {

// A head of its own wins over tie_word_embeddings, as in transformers. Fine-tuning can untie it and leave the flag set.
std::optional<std::string> lm_head_module_of(const Config& config, const ModelParts& parts, const std::string& module) {
  const bool tied =
      config.flag("tie_word_embeddings", false) && !parts.weights.checkpoint().contains(module + ".weight");
  return tied ? std::nullopt : std::optional(module);
}

class Decoder final : public Model {
 public:
  Decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec, int residuals)
      : embedding_factor_(spec.embedding_factor),
        vocabulary_(parts, spec.embedding, lm_head_module_of(config, parts, spec.lm_head),
                    config.integer("vocab_size", 1, kMaxVocabulary), read_hidden(config)) {
    require_text(config, "hidden_act", "silu");
    const int hidden = read_hidden(config);
    state_ = parts.workspace.declare_carried("state", residuals * hidden);
    block_input_ = parts.workspace.declare_carried("block input", hidden);
    guess_input_ = parts.workspace.declare_short("guess input", hidden);
    block_output_ = parts.workspace.declare("block output", hidden);

    const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
    for (int index = 0; index < layers; ++index) {
      const std::string prefix = spec.layers + std::to_string(index) + ".";
      std::optional<NgramMemory> memory = spec.memory ? spec.memory(index, prefix) : std::nullopt;
      layers_.push_back({{spec.to_attention(prefix), spec.attention(index, prefix), spec.to_feed_forward(prefix),
                          spec.feed_forward(index, prefix)},
                         std::move(memory)});
    }
    to_head_ = spec.to_head();
    if (parts.wants_draft_head) build_draft_head(config, parts, spec);
  }

  void embed(const Pass& pass) const override {
    vocabulary_.embed(pass, embedding_factor_, state_(pass.step));
    enter(pass, layers_.front(), {});
  }

  void run_layer(const Pass& pass, int index) const override {
    const Rows state = state_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    const Layer& layer = layers_[index];
    layer.attention->forward(pass, x, y);
    pass.finish_block(y);
    layer.to_feed_forward->advance(pass, y, state, x);
    pass.mark(Branch::kGuess);
    layer.feed_forward->forward(pass, x, y);
    const Layer* next = index + 1 < layers() ? &layers_[index + 1] : nullptr;
    if (next != nullptr && next->feed_forward->wants_to_guess(pass)) {
      pass.guess([&] {
        next->to_feed_forward->preview(pass, state, guess_input_(pass.step));
        next->feed_forward->guess(pass, guess_input_(pass.step));
      });
    }
    pass.finish_block(y);
    if (next != nullptr) {
      enter(pass, *next, y);
    } else {
      to_head_->advance(pass, y, state, x);
    }
    if (draft_head_) draft_head_->watch(pass, index + 1, state);
  }

  [[nodiscard]] Rows finish(const Pass& pass) const override { return block_input_(pass.step); }

  [[nodiscard]] int layers() const override { return static_cast<int>(layers_.size()); }
  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }
  [[nodiscard]] const DraftHead* draft_head() const override { return draft_head_.get(); }

 private:
  struct Layer : DecoderLayer {
    std::optional<NgramMemory> memory;
  };

  void build_draft_head(const Config& config, ModelParts& parts, const DecoderSpec& spec) {
    parts.experts.end_model();
    parts.model_matrices = static_cast<int>(parts.weights.matrices().size());
    const std::vector<AttentionCost> models_costs = parts.attention_costs;
    Checkpoint& dense = parts.weights.checkpoint();
    Checkpoint* routed = parts.expert_checkpoint;
    if (parts.draft_checkpoint != nullptr)
      parts.weights.use_checkpoint(*(parts.expert_checkpoint = parts.draft_checkpoint));
    draft_head_ = build_mtp(config, parts, spec, vocabulary_, state_, block_input_);
    if (!draft_head_ && spec.draft_head) draft_head_ = spec.draft_head(vocabulary_);
    parts.weights.use_checkpoint(dense);
    parts.expert_checkpoint = routed;
    parts.attention_costs = models_costs;
  }

  void enter(const Pass& pass, const Layer& layer, Rows block_output) const {
    const Rows state = state_(pass.step);
    if (layer.memory) {
      if (block_output.data != nullptr) layer.to_attention->take_in(pass, block_output, state, block_input_(pass.step));
      layer.memory->add_to(pass, state);
    }
    layer.to_attention->advance(pass, layer.memory ? Rows{} : block_output, state, block_input_(pass.step));
  }

  float embedding_factor_;
  Vocabulary vocabulary_;
  std::vector<Layer> layers_;
  std::unique_ptr<Connection> to_head_;
  std::unique_ptr<DraftHead> draft_head_;
  Activation state_;  // the residuals; the others are [tokens, hidden]
  Activation block_input_;
  Activation guess_input_;
  Activation block_output_;
};

}  // namespace

std::unique_ptr<Model> build_decoder(const Config& config, ModelParts& parts, DecoderSpec spec) {
  if (spec.to_head) return std::make_unique<Decoder>(config, parts, spec, kResiduals);
  const auto pre_norm = [&](const std::string& module, float factor) {
    return std::make_unique<PreNorm>(parts.weights.norm(module, read_hidden(config), spec.norm_dtype, factor),
                                     spec.epsilon, spec.residual_factor);
  };
  spec.to_attention = [&](const std::string& prefix) { return pre_norm(prefix + "input_layernorm", 1); };
  spec.to_feed_forward = [&](const std::string& prefix) { return pre_norm(prefix + "post_attention_layernorm", 1); };
  spec.to_head = [&] { return pre_norm("model.norm", spec.logit_factor); };
  return std::make_unique<Decoder>(config, parts, spec, 1);
}

}  // namespace tandem
