#include "layers/gated_delta_net.h"

#include <algorithm>
#include <cmath>

#include "layers/tensor_parallel.h"

namespace tandem {
namespace {

constexpr float kL2NormEpsilon = 1e-6F;

enum class DeltaInput : uint8_t { kQuery, kKey, kValue, kOutputGate };

struct DeltaInputHead {
  DeltaInput kind;
  int head;
};

// Where a head starts in the order of in_proj_qkv, which is also that of the convolution.
int first_channel(const GatedDeltaNetSpec& spec, DeltaInputHead input) {
  return (static_cast<int>(input.kind) * spec.key_heads + input.head) * kDeltaHeadDim;
}

std::vector<MatrixSource> find_input_rows(DenseWeights& weights, const std::string& prefix,
                                          const GatedDeltaNetSpec& spec, std::span<const DeltaInputHead> inputs) {
  const auto find = [&](const char* module, int heads) {
    return weights.find({prefix + module, heads * kDeltaHeadDim}, spec.hidden, spec.storage);
  };
  std::vector<MatrixSource> rows;
  // llama.cpp's converter takes this one apart.
  if (spec.fuses_projections && !weights.checkpoint().contains(prefix + "in_proj_qkv.weight")) {
    const MatrixSource fused = find("in_proj_qkvz", 2 * spec.key_heads + 2 * spec.value_heads);
    const int sharing = spec.value_heads / spec.key_heads;
    for (const auto [kind, head] : inputs) {
      const int heads_each = kind >= DeltaInput::kValue ? sharing : 1;
      const int before = kind == DeltaInput::kOutputGate ? 2 + sharing : static_cast<int>(kind);
      rows.push_back(fused.part((head / heads_each * (2 + 2 * sharing) + before + head % heads_each) * kDeltaHeadDim,
                                kDeltaHeadDim));
    }
    return rows;
  }
  const MatrixSource qkv = find("in_proj_qkv", 2 * spec.key_heads + spec.value_heads);
  const MatrixSource gates = find("in_proj_z", spec.value_heads);
  for (const DeltaInputHead input : inputs) {
    rows.push_back(input.kind == DeltaInput::kOutputGate ? gates.part(input.head * kDeltaHeadDim, kDeltaHeadDim)
                                                         : qkv.part(first_channel(spec, input), kDeltaHeadDim));
  }
  return rows;
}

// Also lists the key heads that they read.
std::vector<DeltaHead> describe_heads(const GatedDeltaNetSpec& spec, Range value_heads, std::vector<int>& key_heads) {
  const int sharing = spec.value_heads / spec.key_heads;
  std::vector<DeltaHead> heads;
  for (int head = value_heads.first; head < value_heads.end(); ++head) {
    const int key_head = spec.tiles_heads ? head % spec.key_heads : head / sharing;
    const auto place = static_cast<int32_t>(std::ranges::find(key_heads, key_head) - key_heads.begin());
    if (place == std::ssize(key_heads)) key_heads.push_back(key_head);
    const int beta_column = spec.fuses_projections ? head + key_head * sharing : head;
    heads.push_back({place, beta_column, beta_column + (spec.fuses_projections ? sharing : spec.value_heads)});
  }
  return heads;
}

}  // namespace

GatedDeltaNet::GatedDeltaNet(ModelParts& parts, const std::string& prefix, const GatedDeltaNetSpec& spec)
    : epsilon_(spec.epsilon) {
  DenseWeights& weights = parts.weights;
  const MatrixSource output = weights.find({prefix + "out_proj", spec.hidden, kDummyAttentionGain},
                                           spec.value_heads * kDeltaHeadDim, spec.storage);
  const RankRange split =
      range_for(parts.shard, spec.value_heads, fewest_to_fill(kDeltaHeadDim, group_columns(output.format)));
  const Range own = split.range;
  idle_ = split.idle;
  std::vector<int> key_heads;
  heads_ = weights.constant(describe_heads(spec, own, key_heads));
  value_width_ = own.count * kDeltaHeadDim;
  key_width_ = static_cast<int>(key_heads.size()) * kDeltaHeadDim;

  std::vector<DeltaInputHead> inputs;
  for (const DeltaInput kind : {DeltaInput::kOutputGate, DeltaInput::kValue}) {
    for (int head = own.first; head < own.end(); ++head) inputs.push_back({kind, head});
  }
  for (const DeltaInput kind : {DeltaInput::kQuery, DeltaInput::kKey}) {
    for (const int head : key_heads) inputs.push_back({kind, head});
  }
  std::vector<MatrixSource> rows = find_input_rows(weights, prefix, spec, inputs);
  for (const char* gates : spec.fuses_projections ? std::vector{"in_proj_ba"} : std::vector{"in_proj_b", "in_proj_a"})
    rows.push_back(
        weights.find({prefix + gates, spec.value_heads * (spec.fuses_projections ? 2 : 1)}, spec.hidden, {}));
  input_ = weights.linear(rows);
  output_ = &weights.matrix(output.column_part(own.times(kDeltaHeadDim)));

  const int channels = value_width_ + 2 * key_width_;
  const int all_channels = (2 * spec.key_heads + spec.value_heads) * kDeltaHeadDim;
  taps_ = weights.derived(
      {prefix + "conv1d.weight", "BF16", {all_channels, 1, spec.taps}, TensorSpec::Fill::kCentred, 0.5F},
      static_cast<size_t>(spec.taps) * channels, [=](auto published, int index) {
        const int back = index / channels;
        const DeltaInputHead input = inputs[own.count + index % channels / kDeltaHeadDim];
        return published[(first_channel(spec, input) + index % kDeltaHeadDim + 1) * spec.taps - 1 - back];
      });
  // A GGUF holds the rates themselves.
  const bool are_logarithms = weights.checkpoint().container() != Container::kGguf;
  decay_rates_ = weights.derived({prefix + "A_log", "BF16", {spec.value_heads}}, own.count, [=](auto rates, int head) {
    return are_logarithms ? -std::exp(rates[own.first + head]) : rates[own.first + head];
  });
  decay_biases_ = weights.floats({prefix + "dt_bias", "BF16", {spec.value_heads}}).from(own.first);
  unit_length_ = weights.constant(std::vector<float>(kDeltaHeadDim, 1 / std::sqrt(float{kDeltaHeadDim})));
  // Unlike the model's other norms, it is not centred on zero.
  output_norm_ = weights.floats({prefix + "norm.weight", "BF16", {kDeltaHeadDim}, TensorSpec::Fill::kPositive});

  const int state_bytes = own.count * kDeltaStateFloats * static_cast<int>(sizeof(float));
  conv_inputs_ =
      &parts.state.declare_ring(spec.taps - 1, channels * static_cast<int>(sizeof(float)), /*spans_pages=*/true);
  state_ = &parts.state.declare_recurrent(state_bytes);
  if (!idle_) {
    parts.attention_costs.push_back({.operations = 7.0 * own.count * kDeltaStateFloats,
                                     .key_bytes = 2 * state_bytes,
                                     .most_keys = 1,
                                     .is_state = true});
  }
  projected_ = parts.workspace.declare("projected", input_.rows());
  filtered_ = parts.workspace.declare("attended", channels);
}

void GatedDeltaNet::forward(const Pass& pass, Rows x, Rows out) const {
  Backend& backend = pass.backend;
  if (idle_) return backend.clear(out);
  const Rows projected = projected_(pass.step);
  const Rows filtered = filtered_(pass.step);
  input_(backend, x, projected);

  const RecentRows recent = conv_inputs_->with_fresh(projected.data + value_width_, projected.stride);
  backend.causal_conv(pass.step, {recent, taps_.get(), filtered.width}, filtered);
  backend.remember(pass.step, recent);
  const auto normalize_heads = [&](const DeviceArray<const float>& weight, float epsilon, Rows heads) {
    backend.transform_heads(
        pass.step,
        {{{.head_dim = kDeltaHeadDim, .normalize = true, .norm_weight = weight.get(), .epsilon = epsilon}, heads}});
  };
  normalize_heads(unit_length_, kL2NormEpsilon / kDeltaHeadDim, filtered.columns(value_width_, 2 * key_width_));

  // It replaces the unfiltered values, and so follows its gates as SwiGLU wants.
  const Rows attended = projected.columns(value_width_, value_width_);
  const int first_gate = value_width_ + filtered.width;
  backend.delta_rule(pass.step,
                     {.queries = filtered.columns(value_width_, key_width_),
                      .keys = filtered.columns(value_width_ + key_width_, key_width_),
                      .values = filtered.columns(0, value_width_),
                      .gates = projected.columns(first_gate, projected.width - first_gate),
                      .heads = heads_.get(),
                      .decay_rates = decay_rates_.get(),
                      .decay_biases = decay_biases_.get(),
                      .scale = 1 / std::sqrt(float{kDeltaHeadDim}),
                      .state = *state_},
                     attended);
  normalize_heads(output_norm_, epsilon_, attended);
  backend.linear(*output_, LinearInput::swiglu(projected.columns(0, 2 * value_width_), INFINITY), out);
}

}  // namespace tandem
