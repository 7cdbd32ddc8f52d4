#pragma once

// The scratch memory of the GPU's kernels. It needs no CUDA, so that any build can plan for a GPU.

#include "backend/ops/attention.h"
#include "backend/ops/hyper_connections.h"
#include "backend/ops/limits.h"
#include "backend/ops/moe.h"
#include "backend/ops/sampling.h"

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
  const size_t by_gemv =
      rounded(limits.hidden) * limits.tokens + gemv_rows * (gate_up + rounded(limits.expert_width) + output);
  return rows * (kExpertTileBytes + 2 * sizeof(int)) + greater(by_gemm, by_gemv) + 8 * kScratchAlignment;
}

// For the blocks that share a row in sampling or in the indexer's top-k.
inline constexpr int kMostTeamBlocks = 32;
inline constexpr size_t kTeamBytes = 10240;

// Each branch has this much, at the start of the scratch memory.
inline size_t branch_scratch_bytes(const StepLimits& limits) {
  constexpr size_t kTokensSelectedAtOnce = 8;
  const size_t rows = lesser(limits.tokens, kShortStepRows);
  const size_t rounded = sizeof(Bf16) * rows * round_up(limits.widest_input, kBlockColumns);
  const size_t scores = sizeof(float) * kTokensSelectedAtOnce * round_up(limits.index_entries, 64);
  return round_up(greater(rounded, scores) + rows * (kTeamBytes + limits.hidden) + 4 * kScratchAlignment,
                  kScratchAlignment);
}

// The default is more than any GPU has.
inline size_t scratch_bytes(const StepLimits& limits, int multiprocessors = 256) {
  constexpr size_t kTokensSelectedAtOnce = 64;
  const size_t rows = greater(limits.tokens, limits.sampled_rows);
  const size_t of_each_operation[] = {
      sizeof(float) * multiprocessors * kPartialHeadsPerMultiprocessor * (kMaxHeadDim + 3) + 3 * kScratchAlignment,
      expert_scratch_bytes(limits), sizeof(Bf16) * rows * round_up(limits.widest_input, kBlockColumns),
      limits.sampled_rows * (sizeof(float) * limits.vocabulary + sizeof(SampleSpec) + kTeamBytes +
                             sizeof(uint64_t) * kMostTeamBlocks * kMaxTopLogprobs),
      sizeof(float) * kTokensSelectedAtOnce * round_up(limits.index_entries, 64) + kShortStepRows * kTeamBytes};
  size_t most = 0;
  for (const size_t bytes : of_each_operation) most = greater(most, bytes);
  return kBranches * branch_scratch_bytes(limits) + 4 * kScratchAlignment + most;
}

}  // namespace tandem::cuda
