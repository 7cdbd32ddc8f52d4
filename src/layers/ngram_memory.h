#pragma once

#include "layers/parts.h"

namespace tandem {

// Adds to each of a token's four residuals what a table holds for its latest n-grams. The table's rows give a key for
// each residual and one value, and a residual takes the value in as far as it agrees with its key. Every rank does
// all of it.
class NgramMemory {
 public:
  // DeepSeek-V4.1's Engram.
  static NgramMemory engram(ModelParts& parts, const std::string& prefix, const NgramTable& table, int hidden,
                            float epsilon, const Storage& storage);
  // Qwen3.8-Flash-Next's PLE. It also adds a causal convolution of the same, whose taps are `dilation` apart.
  static NgramMemory with_convolution(ModelParts& parts, const std::string& prefix, const NgramTable& table, int hidden,
                                      float epsilon, int taps, int dilation);

  void add_to(const Pass& pass, Rows residuals) const;

 private:
  NgramMemory(ModelParts& parts, const NgramTable& table, Linear projection, float epsilon);

  const NgramTable* table_;
  Linear projection_;  // the keys, then the value
  float epsilon_;
  DeviceArray<const float> query_weights_;
  DeviceArray<const float> key_weights_;  // optional
  Activation rows_;
  Activation projected_;
  // Only with a convolution.
  DeviceArray<const float> conv_norm_;
  DeviceArray<const float> taps_;
  const RecentRows* conv_inputs_ = nullptr;
  int dilation_ = 1;
};

}  // namespace tandem
