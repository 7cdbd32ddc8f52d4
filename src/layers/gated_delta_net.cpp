#include "layers/gated_delta_net.h"

#include <algorithm>

namespace tandem {
namespace {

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
  const auto part = [&](const char* module, int heads) {
    return DenseWeights::Part{prefix + module, heads * kDeltaHeadDim};
  };
  std::vector<MatrixSource> rows;
  // llama.cpp's converter takes this one apart.
  if (spec.fuses_projections && !weights.checkpoint().contains(prefix + "in_proj_qkv.weight")) {
    const MatrixSource fused =
        weights.find(part("in_proj_qkvz", 2 * spec.key_heads + 2 * spec.value_heads), spec.hidden, spec.storage);
    const int sharing = spec.value_heads / spec.key_heads;
    for (const auto [kind, head] : inputs) {
      const int heads_each = kind >= DeltaInput::kValue ? sharing : 1;
      const int before = kind == DeltaInput::kOutputGate ? 2 + sharing : static_cast<int>(kind);
      rows.push_back(fused.part((head / heads_each * (2 + 2 * sharing) + before + head % heads_each) * kDeltaHeadDim,
                                kDeltaHeadDim));
    }
    return rows;
  }
  const std::vector found = weights.find_each(
      {part("in_proj_qkv", 2 * spec.key_heads + spec.value_heads), part("in_proj_z", spec.value_heads)},
      prefix + "in_proj_qkv_z", spec.hidden, spec.storage);
  const MatrixSource& qkv = found[0];
  const MatrixSource& gates = found[1];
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

DeltaNetWeights declare_gated_delta_net(ModelParts& parts, const std::string& prefix, const GatedDeltaNetSpec& spec) {
  DenseWeights& weights = parts.weights;
  const MatrixSource output = weights.find({prefix + "out_proj", spec.hidden, kDummyAttentionGain},
                                           spec.value_heads * kDeltaHeadDim, spec.storage);
  DeltaNetWeights net{
      .own = range_for(parts.shard, spec.value_heads, fewest_to_fill(kDeltaHeadDim, group_columns(output.format))),
      .taps = spec.taps,
      .epsilon = spec.epsilon,
      .gates_by_silu = spec.gates_by_silu};
  const Range own = net.own.range;
  std::vector<int> key_heads;
  net.heads = weights.constant(describe_heads(spec, own, key_heads));
  net.key_heads = static_cast<int>(key_heads.size());

  std::vector<DeltaInputHead> inputs;
  for (const DeltaInput kind : {DeltaInput::kOutputGate, DeltaInput::kValue}) {
    for (int head = own.first; head < own.end(); ++head) inputs.push_back({kind, head});
  }
  for (const DeltaInput kind : {DeltaInput::kQuery, DeltaInput::kKey}) {
    for (const int head : key_heads) inputs.push_back({kind, head});
  }
  std::vector<MatrixSource> rows = find_input_rows(weights, prefix, spec, inputs);
  std::vector<DenseWeights::Part> gates{{prefix + "in_proj_b", spec.value_heads},
                                        {prefix + "in_proj_a", spec.value_heads}};
  if (spec.fuses_projections) gates = {{prefix + "in_proj_ba", 2 * spec.value_heads}};
  std::ranges::copy(weights.find_each(gates, prefix + "in_proj_b_a", spec.hidden, {}), std::back_inserter(rows));
  net.input = weights.linear(rows);
  net.output = &weights.matrix(output.column_part(own.times(kDeltaHeadDim)));

  net.filter = weights.conv_taps({prefix + "conv1d"}, (2 * spec.key_heads + spec.value_heads) * kDeltaHeadDim,
                                 spec.taps, (own.count + 2 * net.key_heads) * kDeltaHeadDim, [=](int channel) {
                                   return first_channel(spec, inputs[own.count + channel / kDeltaHeadDim]) +
                                          channel % kDeltaHeadDim;
                                 });
  net.decay_rates = declare_decay_rates(weights, {prefix + "A_log", "BF16", {spec.value_heads}}, own);
  net.decay_biases = weights.floats({prefix + "dt_bias", "BF16", {spec.value_heads}}).from(own.first);
  // Unlike the model's other norms, it is not centred on zero.
  net.output_norm = weights.floats({prefix + "norm.weight", "BF16", {kDeltaHeadDim}, TensorSpec::Fill::kPositive});
  return net;
}

}  // namespace tandem
