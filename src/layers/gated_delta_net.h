#pragma once

#include <string>

#include "layers/block.h"

namespace tandem {

// Heads are kDeltaHeadDim wide.
struct GatedDeltaNetSpec {
  int hidden = 0;
  int key_heads = 0;
  int value_heads = 0;  // a multiple of key_heads and of kPanelRows
  int taps = 0;         // of the convolution
  float epsilon = 0;
  Storage storage;
  // Qwen3-Next has in_proj_qkvz and in_proj_ba, with rows grouped by key head, where Qwen3.5 has four matrices.
  bool fuses_projections = false;
  // Value head h reads key head h % key_heads. Otherwise neighbours share a key head.
  bool tiles_heads = false;
};

// Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next. Queries, keys and values pass a short causal
// convolution, and then the delta rule. A sequence keeps the rule's state and the convolution's last inputs in its
// slot, and nothing in its pages. A rank holds a range of the value heads, and the key heads that those read.
class GatedDeltaNet final : public Block {
 public:
  GatedDeltaNet(ModelParts& parts, const std::string& prefix, const GatedDeltaNetSpec& spec);

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  float epsilon_;
  bool idle_ = false;
  int value_width_ = 0;  // of this rank's heads together, like key_width_
  int key_width_ = 0;
  Linear input_;
  const Matrix* output_ = nullptr;
  DeviceArray<const float> taps_;
  DeviceArray<const DeltaHead> heads_;
  DeviceArray<const float> decay_rates_;
  DeviceArray<const float> decay_biases_;
  DeviceArray<const float> unit_length_;  // the weight that makes an RMS norm an L2 norm
  DeviceArray<const float> output_norm_;
  const RecentRows* conv_inputs_ = nullptr;
  const RecurrentState* state_ = nullptr;
  Activation projected_;  // output gates, values, queries, keys, then the rule's gates for every rank's heads
  Activation filtered_;   // values, queries, keys
};

}  // namespace tandem
