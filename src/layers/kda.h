#pragma once

#include <string>

#include "layers/delta_net.h"

namespace tandem {

// Heads are kDeltaHeadDim wide, and so are the low ranks.
struct KdaSpec {
  int hidden = 0;
  int heads = 0;
  int taps = 0;  // of the convolutions
  float epsilon = 0;
  float least_log_decay = 0;
};

// Kimi Delta Attention (KDA), the linear attention of GLM-5.3-Flash. Each key channel decays by itself.
DeltaNetWeights declare_kda(ModelParts& parts, const std::string& prefix, const KdaSpec& spec);

}  // namespace tandem
