#pragma once

#include <string>

#include "layers/block.h"
#include "layers/tensor_parallel.h"

namespace tandem {

// One rank's weights of a DeltaNet, which gated_delta_net.h and kda.h find in their checkpoints.
struct DeltaNetWeights {
  RankRange own;  // value heads
  int key_heads = 0;
  int taps = 0;
  float epsilon = 0;
  bool gates_by_silu = true;  // or the output's gates pass a sigmoid
  // The output's gates unless they are low-rank, values, queries, keys, and then the inputs of the rule's gates.
  Linear input;
  const Matrix* output = nullptr;
  DeviceArray<const float> filter;  // for a CausalConv over the values, queries and keys
  DeviceArray<const DeltaHead> heads;
  DeviceArray<const float> decay_rates;
  DeviceArray<const float> decay_biases;
  DeviceArray<const float> output_norm;
  // With these two, the inputs of the rule's gates start with their low-rank inputs, and each channel decays by itself.
  const Matrix* decay_up = nullptr;
  const Matrix* gate_up = nullptr;
  float least_log_decay = 0;
};

// Linear attention. Queries, keys and values pass a short causal convolution, and then the gated delta rule. A sequence
// keeps the rule's state and the convolution's last inputs in its slot, and nothing in its pages. A rank holds a range
// of the value heads, and the key heads that those read.
class DeltaNet final : public Block {
 public:
  DeltaNet(ModelParts& parts, DeltaNetWeights weights);

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  DeltaNetWeights weights_;
  int value_width_;  // of this rank's heads together, like key_width_
  int key_width_;
  DeviceArray<const float> unit_length_;  // the weight that makes an RMS norm an L2 norm
  const RecentRows* conv_inputs_;
  const RecurrentState* state_;
  const RecentRows* log_;
  Activation projected_;  // output gates, values, queries, keys, then the inputs of the rule's gates
  Activation filtered_;   // values, queries, keys
  Activation channel_gates_;
};

// -exp(A_log) for a range of the `heads`.
DeviceArray<const float> declare_decay_rates(DenseWeights& weights, const TensorSpec& a_log, Range own);

}  // namespace tandem
