#pragma once

#include <string>

#include "layers/parts.h"

namespace tandem {

struct HyperConnectionSpec {
  int hidden = 0;
  int sinkhorn_iterations = 0;
  float mix_epsilon = 0;
  float norm_epsilon = 0;
};

// A hyper-connection (mHC), which replaces a residual connection and its norm. The residual is kResiduals vectors for
// each token, [tokens, kResiduals * hidden]. Every rank holds all of it.
class HyperMixer {
 public:
  // `outputs` is kHyperMixes around a block, and kResiduals at the model's end, where expand() has no use.
  HyperMixer(ModelParts& parts, const std::string& prefix, const std::string& norm, const HyperConnectionSpec& spec,
             int outputs);

  // Mixes the residuals into one normalised input, [tokens, hidden], and computes the weights for expand().
  void collapse(const Pass& pass, Rows residuals, Rows block_input) const;
  // Mixes the residuals with each other and adds the block's output to them, by the weights of the last collapse().
  void expand(const Pass& pass, Rows residuals, Rows block_output) const;

 private:
  HyperConnectionSpec spec_;
  int outputs_;
  DeviceArray<const float> projection_;
  DeviceArray<const float> base_;
  DeviceArray<const float> scale_;
  DeviceArray<const float> norm_;
  Activation mixes_;
};

}  // namespace tandem
