#include "models/dspark.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "models/config_checks.h"

namespace tandem {
namespace {

constexpr int kDsparkLayers = 3;

// Its own counts of experts, where it has any.
Config with_own_experts(const Config& config) {
  const auto count = [&](const char* own, const char* models) {
    return config.integer(config.has(own) ? own : models, 1, kMaxExperts);
  };
  return config.updated(Config::parse(fmt::format(R"({{"n_routed_experts": {}, "num_experts_per_tok": {}}})",
                                                  count("dspark_n_routed_experts", "n_routed_experts"),
                                                  count("dspark_num_experts_per_tok", "num_experts_per_tok")),
                                      "DSpark's config"));
}

class Dspark final : public DraftHead {
 public:
  Dspark(const Config& config, ModelParts& parts, const DsparkSpec& spec, const Vocabulary& vocabulary)
      : vocabulary_(vocabulary),
        hidden_(spec.attention.hidden),
        epsilon_(spec.attention.epsilon),
        model_layers_(config.integer("num_hidden_layers", 1, kMaxLayers)),
        noise_token_(config.integer("dspark_noise_token_id", 0, vocabulary.size() - 1)),
        targets_(read_layer_list(config, "dspark_target_layer_ids")) {
    require_integer(config, "dspark_block_size", kDraftBlock);
    // A GGUF holds the head alone, as a model of three layers, and its targets are the residuals that enter layers.
    const bool in_gguf = parts.weights.checkpoint().container() == Container::kGguf;
    for (int& target : targets_) target += spec.targets_leave && !in_gguf ? 1 : 0;
    if (targets_.empty() || targets_.front() < 1 || targets_.back() > model_layers_)
      config.refuse("dspark_target_layer_ids", "must name layers of the model");
    DenseWeights& weights = parts.weights;
    const int rank = read_multiple(config, "dspark_markov_rank", kColumnMultiple, hidden_);
    const int joined = static_cast<int>(targets_.size()) * hidden_;
    projection_ = &weights.matrix({"mtp.0.main_proj", hidden_}, joined, spec.attention.storage);
    norm_ = weights.norm("mtp.0.main_norm", hidden_);
    even_gates_ = weights.constant(std::vector<float>(size_t{kResiduals} * hidden_));

    CompressedAttentionSpec attention = spec.attention;
    attention.attends_in_blocks = true;
    const Config own = with_own_experts(config);
    const DecoderSpec blocks = compressed_decoder(own, parts, {attention}, 0);
    std::string prefix;
    for (int index = 0; index < kDsparkLayers; ++index) {
      prefix = fmt::format("{}.{}.", in_gguf ? "layers" : "mtp", index);
      layers_.push_back({spec.to_attention(prefix), blocks.attention(0, prefix), spec.to_feed_forward(prefix),
                         blocks.feed_forward(in_gguf ? index : model_layers_ + index, prefix)});
    }
    if (in_gguf) prefix.clear();
    to_head_ = spec.to_head(prefix);
    markov_embedding_ = &weights.matrix({prefix + spec.markov_embedding, vocabulary.size()}, rank, {});
    markov_head_ = &weights.matrix({prefix + spec.markov_head, vocabulary.size()}, rank, {});

    Workspace& workspace = parts.workspace;
    targets_means_ = workspace.declare_carried("draft targets", joined);
    state_ = workspace.declare_carried("state", kResiduals * hidden_);
    block_input_ = workspace.declare_carried("block input", hidden_);
    block_output_ = workspace.declare("block output", hidden_);
  }

  [[nodiscard]] Traits traits() const override { return {"DSpark layers", kDraftBlock, noise_token_}; }

  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }

  void watch(const Pass& pass, int layer, Rows residuals) const override {
    Backend& backend = pass.backend;
    const Rows means = targets_means_(pass.step);
    // Gates of zero halve the sum, which gives twice the mean. The norm undoes that, given four times the epsilon.
    const Rows gates{const_cast<float*>(even_gates_.get()), residuals.count, residuals.width, 0};
    if (const auto target = std::ranges::find(targets_, layer); target != targets_.end())
      backend.gate_and_sum(gates, residuals,
                           means.columns(static_cast<int>(target - targets_.begin()) * hidden_, hidden_));
    if (layer < model_layers_) return;
    const Rows summary = block_output_(pass.step);
    backend.linear(*projection_, means, summary);
    backend.rms_norm(summary, norm_.get(), 4 * epsilon_, summary);
    for (const DecoderLayer& own : layers_)
      static_cast<const CompressedAttention&>(*own.attention).store_keys(pass, summary);
  }

  Rows run(const Pass& pass, PassKind /*kind*/, const int32_t* /*source_rows*/, bool /*predicts*/) const override {
    const Rows state = state_(pass.step);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    vocabulary_.embed(pass, 1, state);
    for (const DecoderLayer& layer : layers_) {
      layer.attend(pass, &layer == &layers_.front() ? Rows{} : y, state, x, y);
      layer.finish(pass, state, x, y);
    }
    to_head_->advance(pass, y, state, x);
    return x;
  }

  void score_transitions(const Pass& pass, Rows logits) const override {
    const Rows embedded = block_output_(pass.step).columns(0, markov_embedding_->columns);
    pass.backend.embed(pass.step, *markov_embedding_, 0, 1, embedded);
    pass.backend.linear(*markov_head_, embedded, logits);
  }

 private:
  const Vocabulary& vocabulary_;
  int hidden_;
  float epsilon_;
  int model_layers_;
  int32_t noise_token_;
  std::vector<int> targets_;  // the layers that their residuals enter
  const Matrix* projection_;
  DeviceArray<const float> norm_;
  DeviceArray<const float> even_gates_;
  std::vector<DecoderLayer> layers_;
  std::unique_ptr<Connection> to_head_;
  const Matrix* markov_embedding_;
  const Matrix* markov_head_;
  Activation targets_means_;
  Activation state_;
  Activation block_input_;
  Activation block_output_;
};

}  // namespace

std::unique_ptr<DraftHead> build_dspark(const Config& config, ModelParts& parts, const DsparkSpec& spec,
                                        const Vocabulary& vocabulary) {
  const Checkpoint& checkpoint = parts.weights.checkpoint();
  const bool is_dummy = checkpoint.container() == Container::kDummy;
  if (!(is_dummy ? config.has("dspark_block_size") : checkpoint.contains("mtp.0.main_norm.weight"))) return nullptr;
  return std::make_unique<Dspark>(config, parts, spec, vocabulary);
}

Config dspark_config_of(const Gguf& file) {
  const Config own = file.metadata().under("dflash.");
  const TensorInfo* markov = file.stored("markov_w1.weight");
  if (markov == nullptr || markov->shape.empty()) return own.only("");
  return Config::of({{"dspark_block_size", own.integer("block_size", 1, kMaxWidth)},
                     {"dspark_markov_rank", markov->shape.back()},
                     {"dspark_n_routed_experts", own.integer("expert_count", 1, kMaxExperts)},
                     {"dspark_noise_token_id", file.metadata().integer("tokenizer.ggml.mask_token_id", 0, INT32_MAX)},
                     {"dspark_num_experts_per_tok", own.integer("expert_used_count", 1, kMaxPicks)},
                     {"dspark_target_layer_ids", own.integers("target_layers")}},
                    file.location());
}

}  // namespace tandem
