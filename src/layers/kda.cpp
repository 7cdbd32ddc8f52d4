#include "layers/kda.h"

namespace tandem {

DeltaNetWeights declare_kda(ModelParts& parts, const std::string& prefix, const KdaSpec& spec) {
  DenseWeights& weights = parts.weights;
  const int width = spec.heads * kDeltaHeadDim;
  const MatrixSource output = weights.find({prefix + "o_proj", spec.hidden, kDummyAttentionGain}, width, {});
  DeltaNetWeights net{
      .own = range_for(parts.shard, spec.heads, fewest_to_fill(kDeltaHeadDim, group_columns(output.format))),
      .taps = spec.taps,
      .epsilon = spec.epsilon,
      .gates_by_silu = false,
      .least_log_decay = spec.least_log_decay};
  const Range own = net.own.range;
  const Range channels = own.times(kDeltaHeadDim);
  net.key_heads = own.count;
  std::vector<DeltaHead> heads;
  heads.reserve(own.count);
  for (int head = 0; head < own.count; ++head) heads.push_back({head, 2 * kDeltaHeadDim + own.first + head});
  net.heads = weights.constant(heads);

  const std::vector qkv =
      weights.find_each({{prefix + "q_proj", width}, {prefix + "k_proj", width}, {prefix + "v_proj", width}},
                        prefix + "qkv_proj", spec.hidden, {});
  const auto find = [&](const char* module, int rows) {
    return weights.find({prefix + module, rows}, spec.hidden, {});
  };
  net.input = weights.linear(std::vector{qkv[2].part(channels), qkv[0].part(channels), qkv[1].part(channels),
                                         find("f_a_proj", kDeltaHeadDim), find("g_a_proj", kDeltaHeadDim),
                                         find("b_proj", spec.heads)});
  net.decay_up = &weights.matrix(weights.find({prefix + "f_b_proj", width}, kDeltaHeadDim, {}).part(channels));
  net.gate_up = &weights.matrix(weights.find({prefix + "g_b_proj", width}, kDeltaHeadDim, {}).part(channels));
  net.output = &weights.matrix(output.column_part(channels));

  net.filter = weights.conv_taps(
      {prefix + "v_conv1d", prefix + "q_conv1d", prefix + "k_conv1d"}, width, spec.taps, 3 * channels.count,
      [=](int channel) { return channel / channels.count * width + channels.first + channel % channels.count; });
  net.decay_rates = declare_decay_rates(weights, {prefix + "A_log", "F32", {spec.heads}}, own);
  net.decay_biases = weights.floats({prefix + "dt_bias", "F32", {width}}).from(channels.first);
  net.output_norm = weights.norm(prefix + "o_norm", kDeltaHeadDim);
  return net;
}

}  // namespace tandem
