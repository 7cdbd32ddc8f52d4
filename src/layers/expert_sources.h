#pragma once

#include <string>

#include "layers/moe.h"

namespace tandem {

// What a model's publisher calls one layer's routed experts.
struct ExpertNames {
  int layer = 0;
  std::string prefix;  // followed by an expert's id, a dot and the MlpSpec's names
  // Set if all experts are in two tensors under the prefix instead: [count, 2 * width, hidden], gate first, and down.
  const char* stacked_gate_up = nullptr;
  const char* stacked_down = nullptr;
};

// Finds `count` experts in parts.expert_checkpoint, and reads no weights. GGUF and converted directories have their own
// names for experts, so only `names.layer` is used for those.
ExpertLayer find_experts(ModelParts& parts, const ExpertNames& names, int count, const MlpSpec& spec);

}  // namespace tandem
