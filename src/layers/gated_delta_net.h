#pragma once

#include <string>

#include "layers/delta_net.h"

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
  bool gates_by_silu = true;
};

// Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next. A head's key channels decay alike.
DeltaNetWeights declare_gated_delta_net(ModelParts& parts, const std::string& prefix, const GatedDeltaNetSpec& spec);

}  // namespace tandem
