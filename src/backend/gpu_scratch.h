#pragma once

// The scratch memory of the GPU's kernels. It needs no CUDA, so that any build can plan for a GPU.

#include "backend/ops/attention.h"
#include "backend/ops/hyper_connections.h"
#include "backend/ops/limits.h"
#include "backend/ops/moe.h"

namespace tandem::cuda {

inline constexpr size_t kScratchAlignment = 256;
inline constexpr int kPartialHeadsPerMultiprocessor = 64;  // of attention that is split over its keys
// Up to this many, launches cost more than the room for every slice's outputs at once.
inline constexpr int kTokensToJoinSlices = 32;
inline constexpr size_t kExpertTileBytes = 16;

inline size_t expert_scratch_bytes(const StepLimits& limits) {
  const size_t widest_input = round_up(greater(limits.hidden, limits.expert_width), kBlockColumns);
  const size_t per_pick = kExpertTileBytes + 2 * sizeof(int) + sizeof(Bf16) * widest_input +
                          sizeof(float) * (2 * limits.expert_width + limits.hidden);
  const int rows = greater(limits.tokens, lesser(limits.tokens, kTokensToJoinSlices) * limits.expert_slices);
  return per_pick * rows * limits.picks + 8 * kScratchAlignment;
}

// The default is more than any GPU has.
inline size_t scratch_bytes(const StepLimits& limits, int multiprocessors = 256) {
  constexpr size_t kTokensSelectedAtOnce = 64;
  const size_t rows = greater(limits.tokens, limits.sampled_rows);
  const size_t of_each_operation[] = {
      sizeof(float) * multiprocessors * kPartialHeadsPerMultiprocessor * (kMaxHeadDim + 2) + 2 * kScratchAlignment,
      expert_scratch_bytes(limits), sizeof(Bf16) * rows * round_up(limits.widest_input, kBlockColumns),
      sizeof(float) * limits.sampled_rows * limits.vocabulary,
      sizeof(float) * kTokensSelectedAtOnce * limits.index_entries};
  size_t most = 0;
  for (const size_t bytes : of_each_operation) most = greater(most, bytes);
  return kScratchAlignment + most;
}

}  // namespace tandem::cuda
