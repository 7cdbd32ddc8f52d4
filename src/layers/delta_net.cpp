#include "layers/delta_net.h"

#include <cmath>
#include <utility>

namespace tandem {
namespace {

constexpr float kL2NormEpsilon = 1e-6F;

}  // namespace

DeviceArray<const float> declare_decay_rates(DenseWeights& weights, const TensorSpec& a_log, Range own) {
  // A GGUF holds the rates themselves.
  const bool are_logarithms = weights.checkpoint().container() != Container::kGguf;
  return weights.derived(a_log, own.count, [=](auto rates, int head) {
    return are_logarithms ? -std::exp(rates[own.first + head]) : rates[own.first + head];
  });
}

DeltaNet::DeltaNet(ModelParts& parts, DeltaNetWeights weights)
    : weights_(std::move(weights)),
      value_width_(weights_.own.range.count * kDeltaHeadDim),
      key_width_(weights_.key_heads * kDeltaHeadDim),
      unit_length_(parts.weights.constant(std::vector<float>(kDeltaHeadDim, 1 / std::sqrt(float{kDeltaHeadDim})))) {
  const int channels = value_width_ + 2 * key_width_;
  const int state_floats = weights_.own.range.count * kDeltaStateFloats;
  const int state_bytes = state_floats * static_cast<int>(sizeof(float));
  conv_inputs_ =
      &parts.state.declare_ring(weights_.taps - 1, channels * static_cast<int>(sizeof(float)), /*spans_pages=*/true);
  state_ = &parts.state.declare_recurrent(state_bytes);
  log_ = &parts.state.declare_ring(kMostTentativeRows, weights_.own.range.count * static_cast<int>(sizeof(DeltaInputs)),
                                   /*spans_pages=*/false);
  if (!weights_.own.idle) {
    parts.attention_costs.push_back(
        {.operations = 7.0 * state_floats, .key_bytes = 2 * state_bytes, .most_keys = 1, .is_state = true});
  }
  const bool low_rank = weights_.gate_up != nullptr;
  projected_ = parts.workspace.declare("projected", weights_.input.rows() + (low_rank ? value_width_ : 0));
  filtered_ = parts.workspace.declare("attended", channels);
  if (low_rank) channel_gates_ = parts.workspace.declare("channel gates", value_width_);
}

void DeltaNet::forward(const Pass& pass, Rows x, Rows out) const {
  Backend& backend = pass.backend;
  if (weights_.own.idle) return backend.clear(out);
  const Rows projected = projected_(pass.step);
  const Rows filtered = filtered_(pass.step);
  const Rows output_gates = projected.columns(0, value_width_);
  const int first_gate = value_width_ + filtered.width;
  DeltaRule rule{.queries = filtered.columns(value_width_, key_width_),
                 .keys = filtered.columns(value_width_ + key_width_, key_width_),
                 .values = filtered.columns(0, value_width_),
                 .gates = projected.columns(first_gate, projected.width - first_gate),
                 .heads = weights_.heads.get(),
                 .decay_rates = weights_.decay_rates.get(),
                 .decay_biases = weights_.decay_biases.get(),
                 .scale = 1 / std::sqrt(float{kDeltaHeadDim}),
                 .state = *state_,
                 .least_log_decay = weights_.least_log_decay,
                 .log = *log_};
  const auto normalize_heads = [&](const DeviceArray<const float>& weight, float epsilon, Rows heads) {
    backend.transform_heads(
        pass.step,
        {{{.head_dim = kDeltaHeadDim, .normalize = true, .norm_weight = weight.get(), .epsilon = epsilon}, heads}});
  };

  const int inputs = weights_.input.rows();
  weights_.input(backend, x, projected.columns(projected.width - inputs, inputs));
  if (weights_.gate_up != nullptr) pass.mark(Branch::kFirst);
  const RecentRows recent = conv_inputs_->with_fresh(projected.data + value_width_, projected.stride);
  backend.causal_conv(pass.step, {recent, weights_.filter.get(), filtered.width}, filtered);
  backend.remember(pass.step, recent);
  normalize_heads(unit_length_, kL2NormEpsilon / kDeltaHeadDim, filtered.columns(value_width_, 2 * key_width_));
  if (weights_.gate_up != nullptr) {
    rule.channel_gates = channel_gates_(pass.step);
    const int rank = weights_.gate_up->columns;
    pass.fork_and_join(Branch::kFirst, [&] {
      backend.linear(*weights_.decay_up, rule.gates.columns(0, rank), rule.channel_gates);
      backend.linear(*weights_.gate_up, rule.gates.columns(rank, rank), output_gates);
    });
  }

  // It replaces the unfiltered values, and so follows its gates as SwiGLU wants.
  const Rows attended = projected.columns(value_width_, value_width_);
  backend.delta_rule(pass.step, rule, attended);
  normalize_heads(weights_.output_norm, weights_.epsilon, attended);
  backend.linear(*weights_.output,
                 weights_.gates_by_silu ? LinearInput::swiglu(projected.columns(0, 2 * value_width_), INFINITY)
                                        : LinearInput::gated(attended, output_gates),
                 out);
}

}  // namespace tandem
