#include "backend/cuda/collectives/staged_sum.h"

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

// An in-place all-reduce of `count` vectors through pinned RAM. In each round a block posts its rank's part, waits for
// the same block of every other rank, and adds up all the parts. Every rank adds in order of rank, and so gets the same
// bits.
__global__ void __launch_bounds__(kSumThreads) sum_kernel(SumBoard board, float4* values, size_t count) {
  await_earlier_kernels();
  const auto post_of = [&](int rank) { return board.posts + rank * kSumBlocks + blockIdx.x; };
  uint64_t round = board.rounds[blockIdx.x];
  for (size_t first = blockIdx.x * kPostVectors; first < count; first += gridDim.x * kPostVectors) {
    ++round;
    const int here = lesser<size_t>(kPostVectors, count - first);
    for (int i = threadIdx.x; i < here; i += kSumThreads) post_of(board.rank)->values[round % 2][i] = values[first + i];
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence_system();
      *static_cast<volatile uint64_t*>(&post_of(board.rank)->round) = round;
    }
    if (threadIdx.x < board.ranks && threadIdx.x != board.rank) {
      const volatile uint64_t& posted = post_of(threadIdx.x)->round;
      while (posted < round && *static_cast<volatile unsigned*>(board.aborted) == 0) continue;
      __threadfence_system();
    }
    __syncthreads();

    float4 sums[kSumVectors] = {};
    for (int rank = 0; rank < board.ranks; ++rank) {
      const float4* source = rank == board.rank ? values + first : post_of(rank)->values[round % 2];
#pragma unroll
      for (int v = 0; v < kSumVectors; ++v) {
        const int i = v * kSumThreads + threadIdx.x;
        const float4 x = i < here ? __ldcv(source + i) : float4{};
        sums[v] = {sums[v].x + x.x, sums[v].y + x.y, sums[v].z + x.z, sums[v].w + x.w};
      }
    }
#pragma unroll
    for (int v = 0; v < kSumVectors; ++v) {
      if (const int i = v * kSumThreads + threadIdx.x; i < here) values[first + i] = sums[v];
    }
  }
  if (threadIdx.x == 0) board.rounds[blockIdx.x] = round;
}

}  // namespace

void sum_through_host(Queue queue, const SumBoard& board, float* values, size_t count) {
  const size_t vectors = count / 4;
  const int blocks = lesser<size_t>(kSumBlocks, ceil_div<size_t>(vectors, kPostVectors));
  launch("summing over the GPUs", sum_kernel, queue, blocks, kSumThreads, 0, board, reinterpret_cast<float4*>(values),
         vectors);
}

}  // namespace tandem::cuda
