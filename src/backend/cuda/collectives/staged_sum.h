#pragma once

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

inline constexpr int kSumBlocks = 16;
inline constexpr int kSumThreads = 1024;
inline constexpr int kSumVectors = 4;  // for each thread, in a round
inline constexpr int kPostVectors = kSumThreads * kSumVectors;

// What one block of one rank shows to the same block of the others, in pinned host memory. Rounds alternate between the
// two buffers: a block writes round n + 2 only after all have posted n + 1, and so have read n.
struct SumPost {
  alignas(128) uint64_t round;
  alignas(128) float4 values[2][kPostVectors];
};

// What one rank's kernel needs for a sum. StagedCollectives owns the memory.
struct SumBoard {
  SumPost* posts;     // [rank, block]
  unsigned* aborted;  // in pinned host memory
  uint64_t* rounds;   // [block], in this rank's GPU memory, so that a replayed graph goes on counting
  int rank;
  int ranks;
};

void sum_through_host(Queue queue, const SumBoard& board, float* values, size_t count);

}  // namespace tandem::cuda
