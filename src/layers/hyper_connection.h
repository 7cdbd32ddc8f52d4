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
  // `outputs` is kHyperMixes before a block, and kResiduals at the model's end.
  HyperMixer(ModelParts& parts, const std::string& prefix, const std::string& norm, const HyperConnectionSpec& spec,
             int outputs);

  // Adds the previous block's output, if there is one, to the residuals, by the weights of the mixer before that block.
  // Then mixes them into one normalised input, [tokens, hidden].
  void advance(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const;
  // That input alone, from the residuals as they are. It changes nothing else. Only in a short step.
  void preview(const Pass& pass, Rows residuals, Rows block_input) const;

 private:
  [[nodiscard]] HyperConnection connection(int outputs) const;

  HyperConnectionSpec spec_;
  int outputs_;
  DeviceArray<const float> projection_;
  DeviceArray<const float> base_;
  DeviceArray<const float> scale_;
  DeviceArray<const float> norm_;
  Activation mixes_;
  Activation unused_mixes_;
};

}  // namespace tandem
