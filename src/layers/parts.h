#pragma once

#include <atomic>

#include "experts/dispatch.h"
#include "layers/state.h"
#include "layers/workspace.h"
#include "weights/dense_weights.h"

namespace tandem {

// Attention averages over tokens. At full strength, dummy weights would make all tokens alike and skew the routing.
inline constexpr float kDummyAttentionGain = 0.3F;

// For benchmarks: gives a layer's picks as a table of [token id, picks], in place of its router's choice.
using ForcedRouting = std::function<std::vector<int32_t>(int layer, int experts, int picks)>;

// What layers declare their needs to when they are built. Nothing is allocated yet.
struct ModelParts {
  ModelParts(Checkpoint& dense, Checkpoint& routed, std::vector<int> numa_nodes)
      : weights(dense), expert_checkpoint(routed), experts(std::move(numa_nodes)) {}

  DenseWeights weights;
  Checkpoint& expert_checkpoint;
  ExpertStore experts;
  Workspace workspace;
  AttentionState state;
  ForcedRouting forced_routing;  // optional
  int dummy_converted_bits = 0;  // 4 or 8 to make dummy experts as a converted directory has them
};

// What layers run with.
struct Pass {
  Backend& backend;
  ExpertDispatch& experts;
  Step step;
  const std::atomic<bool>* unwanted = nullptr;

  // Models ask between layers, and then skip the rest.
  [[nodiscard]] bool abandoned() const { return unwanted != nullptr && *unwanted; }
};

}  // namespace tandem
