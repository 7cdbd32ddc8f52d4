#pragma once

#include "engine/batch.h"
#include "experts/dispatch.h"

namespace tandem {

// What decides how a batch is run.
struct StepShape {
  explicit StepShape(const Batch& batch);

  ExpertStep experts;
  int draws = 0;
  PassKind kind;
  // If so, every row takes the decoding kernels, which learn all else from the GPU's memory. One CUDA graph then serves
  // all batches with these numbers of rows and draws.
  bool repeatable = false;

  // Whether such a step is so common that it gets a graph the first time. Others get one when they come again.
  [[nodiscard]] bool is_common() const;
  [[nodiscard]] int key() const {
    return (experts.tokens * (kShortStepRows + 1) + draws) * kPassKinds + static_cast<int>(kind);
  }
};

}  // namespace tandem
