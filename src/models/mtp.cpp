#include "models/mtp.h"

#include "models/config_checks.h"

namespace tandem {
namespace {

class Mtp final : public DraftHead {
 public:
  Mtp(const Config& config, ModelParts& parts, const DecoderSpec& decoder, const MtpSpec& spec,
      const Vocabulary& vocabulary, Activation state, Activation block_input)
      : vocabulary_(vocabulary.for_drafts(parts.weights)),
        layers_(config.integer("num_hidden_layers", 1, kMaxLayers)),
        hidden_(read_hidden(config)),
        epsilon_(read_positive(config, "rms_norm_eps", decoder.epsilon)),
        normalizes_together_(spec.normalizes_together),
        state_(state),
        block_input_(block_input),
        block_output_(parts.workspace.declare("block output", hidden_)) {
    DenseWeights& weights = parts.weights;
    const bool has_residuals = !spec.state_projection.empty();
    const auto norm = [&](const std::string& module, int width) {
      return weights.norm(module, width, decoder.norm_dtype);
    };
    embedding_norm_ = norm(spec.embedding_norm, hidden_);
    state_norm_ = norm(spec.state_norm, spec.normalizes_together ? kResiduals * hidden_ : hidden_);
    const bool are_joined = !has_residuals || spec.state_projection == spec.projection;
    const MatrixSource projection =
        weights.find({spec.projection, hidden_}, (are_joined ? 2 : 1) * hidden_, spec.storage);
    projection_ = &weights.matrix(has_residuals ? projection.column_part({0, hidden_}) : projection);
    if (has_residuals) {
      state_projection_ =
          &weights.matrix(are_joined ? projection.column_part({hidden_, hidden_})
                                     : weights.find({spec.state_projection, hidden_}, hidden_, spec.storage));
    }
    inputs_ = parts.workspace.declare("projected", (has_residuals ? kResiduals : 2) * hidden_);

    const auto pre_norm = [&](const std::string& module) -> std::unique_ptr<Connection> {
      return std::make_unique<PreNorm>(norm(module, hidden_), epsilon_, 1);
    };
    parked_ = &parts.state.declare_ring(kParkedRows - kMostTentativeRows,
                                        (has_residuals ? kResiduals : 1) * hidden_ * static_cast<int>(sizeof(float)),
                                        /*spans_pages=*/false);
    const size_t snapshot_before = parts.state.snapshot_bytes();
    layer_ = {has_residuals ? decoder.to_attention(spec.layer) : pre_norm(spec.layer + "input_layernorm"),
              decoder.attention(layers_, spec.layer),
              has_residuals ? decoder.to_feed_forward(spec.layer) : pre_norm(spec.layer + "post_attention_layernorm"),
              decoder.feed_forward(layers_, spec.layer)};
    to_head_ = has_residuals ? spec.to_head() : pre_norm(spec.final_norm);
    is_in_snapshots_ = parts.state.snapshot_bytes() > snapshot_before;
  }

  [[nodiscard]] Traits traits() const override { return {.name = "MTP layer", .is_in_snapshots = is_in_snapshots_}; }

  [[nodiscard]] const Vocabulary& vocabulary() const override { return vocabulary_; }

  void watch(const Pass& pass, int layer, Rows /*residuals*/) const override {
    if (layer < layers_) return;
    const Rows states = results(pass);
    pass.backend.remember(pass.step, parked_->with_fresh(states.data, states.stride));
  }

  [[nodiscard]] int32_t parked_row(int slot, int position) const override {
    return static_cast<int32_t>((parked_->in_ring({.slot = slot}, position) - parked_->ring) /
                                (kParkedStride * sizeof(float)));
  }

  Rows run(const Pass& pass, PassKind kind, const int32_t* source_rows, bool predicts) const override {
    const Rows sources = kind == PassKind::kMtpFromParked
                             ? Rows{.data = reinterpret_cast<float*>(parked_->ring), .stride = kParkedStride}
                             : results(pass);
    const Rows x = block_input_(pass.step);
    const Rows y = block_output_(pass.step);
    const Rows state =
        state_projection_ != nullptr ? add_inputs(pass, sources, source_rows) : join_inputs(pass, sources, source_rows);
    layer_.attend(pass, {}, state, x, y);
    if (!predicts) return {};
    layer_.finish(pass, state, x, y);
    to_head_->advance(pass, y, state, x);
    return x;
  }

 private:
  // Slots are no whole number of rows apart, so the rings are read as rows that overlap.
  static constexpr int kParkedStride = 4;

  [[nodiscard]] Rows results(const Pass& pass) const {
    return state_projection_ != nullptr ? state_(pass.step) : block_input_(pass.step);
  }

  // One residual, from the embedding and the state after the final norm, side by side.
  Rows join_inputs(const Pass& pass, Rows sources, const int32_t* source_rows) const {
    Backend& backend = pass.backend;
    const Rows joined = inputs_(pass.step);
    const Rows each = block_output_(pass.step);
    vocabulary_.embed(pass, 1, each);
    backend.rms_norm(each, embedding_norm_.get(), epsilon_, joined.columns(0, hidden_));
    backend.gather(sources, source_rows, each);
    backend.rms_norm(each, state_norm_.get(), epsilon_, joined.columns(hidden_, hidden_));
    const Rows state = state_(pass.step).columns(0, hidden_);
    backend.linear(*projection_, joined, state);
    return state;
  }

  // kResiduals residuals, each from its own earlier self and the embedding.
  Rows add_inputs(const Pass& pass, Rows sources, const int32_t* source_rows) const {
    Backend& backend = pass.backend;
    const Rows state = state_(pass.step);
    const Rows earlier = inputs_(pass.step);
    const Rows embedded = block_output_(pass.step);
    const Rows spare = block_input_(pass.step);
    vocabulary_.embed(pass, 1, embedded);
    backend.rms_norm(embedded, embedding_norm_.get(), epsilon_, spare);
    backend.linear(*projection_, spare, embedded);
    backend.gather(sources, source_rows, earlier);
    if (normalizes_together_) backend.rms_norm(earlier, state_norm_.get(), epsilon_, earlier);
    for (int first = 0; first < state.width; first += hidden_) {
      const Rows own = earlier.columns(first, hidden_);
      if (!normalizes_together_) backend.rms_norm(own, state_norm_.get(), epsilon_, own);
      backend.linear(*state_projection_, own, state.columns(first, hidden_));
      backend.add_and_norm(embedded, 1, state.columns(first, hidden_), embedding_norm_.get(), epsilon_,
                           spare);  // for the sum
    }
    return state;
  }

  Vocabulary vocabulary_;
  int layers_;
  int hidden_;
  float epsilon_;
  bool normalizes_together_;
  bool is_in_snapshots_;
  DeviceArray<const float> embedding_norm_;
  DeviceArray<const float> state_norm_;
  const RecentRows* parked_;
  const Matrix* projection_;
  const Matrix* state_projection_ = nullptr;
  DecoderLayer layer_;
  std::unique_ptr<Connection> to_head_;
  Activation state_;
  Activation block_input_;
  Activation block_output_;
  Activation inputs_;
};

// Configs announce heads that their checkpoints lack, so only dummy weights go by them.
bool has_mtp(const Config& config, const Checkpoint& checkpoint, const MtpSpec& spec) {
  if (checkpoint.container() != Container::kDummy)
    return checkpoint.contains(spec.embedding_norm + ".weight") && checkpoint.contains(spec.state_norm + ".weight");
  return !config.has("dspark_block_size") &&
         config.number("num_nextn_predict_layers", 0) + config.number("mtp_num_hidden_layers", 0) > 0;
}

}  // namespace

MtpSpec appended_mtp(const Config& config) {
  const std::string layer = "model.layers." + std::to_string(config.integer("num_hidden_layers", 1, kMaxLayers)) + ".";
  return {layer, layer + "enorm", layer + "hnorm", layer + "eh_proj", layer + "shared_head.norm"};
}

MtpSpec joined_mtp(const std::string& layer) {
  return {layer, layer + "enorm", layer + "hnorm", layer + "eh_proj", "", {}, layer + "eh_proj"};
}

std::unique_ptr<DraftHead> build_mtp(const Config& config, ModelParts& parts, const DecoderSpec& spec,
                                     const Vocabulary& vocabulary, Activation state, Activation block_input) {
  if (!spec.mtp || !has_mtp(config, parts.weights.checkpoint(), *spec.mtp)) return nullptr;
  return std::make_unique<Mtp>(config, parts, spec, *spec.mtp, vocabulary, state, block_input);
}

}  // namespace tandem
