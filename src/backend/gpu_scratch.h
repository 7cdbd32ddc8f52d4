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

// Up to this many picks for each expert on average, experts are multiplied by GEMV.
inline constexpr int kFewTokensPerExpert = 4;

inline size_t expert_scratch_bytes(const StepLimits& limits) {
  const auto rounded = [](int width) { return sizeof(Bf16) * round_up(width, kBlockColumns); };
  const size_t gate_up = sizeof(float) * 2 * limits.expert_width;
  const size_t output = sizeof(float) * limits.hidden;
  const size_t joined = lesser(limits.tokens, kTokensToJoinSlices) * limits.expert_slices;
  const size_t rows = greater<size_t>(limits.tokens, joined) * limits.picks;
  const size_t gemv_rows = lesser(rows, greater<size_t>(kMaxExperts * kFewTokensPerExpert, joined * limits.picks));
  const size_t by_gemm =
      rounded(limits.hidden) * limits.tokens + rows * (rounded(limits.expert_width) + greater(gate_up, output));
  return rows * (kExpertTileBytes + 2 * sizeof(int)) + greater(by_gemm, gemv_rows * (gate_up + output)) +
         8 * kScratchAlignment;
}

// The default is more than any GPU has.
inline size_t scratch_bytes(const StepLimits& limits, int multiprocessors = 256) {
  constexpr size_t kTokensSelectedAtOnce = 64;
  const size_t rows = greater(limits.tokens, limits.sampled_rows);
  const size_t of_each_operation[] = {
      sizeof(float) * multiprocessors * kPartialHeadsPerMultiprocessor * (kMaxHeadDim + 3) + 3 * kScratchAlignment,
      expert_scratch_bytes(limits), sizeof(Bf16) * rows * round_up(limits.widest_input, kBlockColumns),
      sizeof(float) * limits.sampled_rows * limits.vocabulary,
      sizeof(float) * kTokensSelectedAtOnce * round_up(limits.index_entries, 64)};
  size_t most = 0;
  for (const size_t bytes : of_each_operation) most = greater(most, bytes);
  return kScratchAlignment + most;
}

}  // namespace tandem::cuda
