#pragma once

#include "experts/dispatch.h"
#include "layers/state.h"
#include "layers/workspace.h"
#include "weights/dense_weights.h"

namespace tandem {

// Attention averages over tokens. At full strength, dummy weights would make all tokens alike and skew the routing.
inline constexpr float kDummyAttentionGain = 0.3F;

// What layers declare their needs to when they are built. Nothing is allocated yet.
struct ModelParts {
  ModelParts(Checkpoint& dense, Checkpoint& routed, std::vector<int> numa_nodes)
      : weights(dense), expert_checkpoint(routed), experts(std::move(numa_nodes)) {}

  DenseWeights weights;
  Checkpoint& expert_checkpoint;
  ExpertStore experts;
  Workspace workspace;
  AttentionState state;
};

// What layers run with.
struct Pass {
  Backend& backend;
  ExpertDispatch& experts;
  Step step;
};

}  // namespace tandem
