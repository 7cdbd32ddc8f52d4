#pragma once

// Ordering floats as integers, and finding a cut in them without sorting.

#include "backend/cuda/team.cuh"

namespace tandem::cuda {

__device__ __forceinline__ uint32_t order_key(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // -0 becomes +0
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

// The highest key has the highest value and, among equals, the lowest index. No key is zero.
using SortKey = unsigned long long;
__device__ __forceinline__ SortKey sort_key(float value, int index) {
  return static_cast<SortKey>(order_key(value)) << 32 | static_cast<uint32_t>(~index);
}
__device__ __forceinline__ int index_of(SortKey key) { return static_cast<int>(~static_cast<uint32_t>(key)); }
__device__ __forceinline__ float value_of(SortKey key) {
  const auto bits = static_cast<uint32_t>(key >> 32);
  return __uint_as_float((bits >> 31) != 0 ? bits & 0x7fffffff : ~bits);
}

__device__ __forceinline__ SortKey highest_in_warp(SortKey key) {
  const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(key >> 32));
  return static_cast<SortKey>(high) << 32 |
         __reduce_max_sync(kAllLanes, key >> 32 == high ? static_cast<uint32_t>(key) : 0U);
}

struct Cut {
  uint32_t key;     // the highest order_key() at which the weights, summed downwards, reach the target; else 0
  uint32_t needed;  // of the weight at exactly that key
};

// A radix search by blocks of at least 256 threads, each of which brings its own values.
template <class Weight>
__device__ __forceinline__ Cut find_cut(Team& team, const float* values, int count, uint32_t target, Weight weight_of) {
  __shared__ uint32_t bins[256];
  __shared__ Cut found;
  Cut cut{0, target};
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) bins[threadIdx.x] = 0;
    if (threadIdx.x == 0) found = {0, 0};
    __syncthreads();
    // Runs of one digit are common, and are summed before they reach the contended bin.
    uint32_t run_digit = 0;
    uint32_t run_weight = 0;
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
      const uint32_t key = order_key(values[i]);
      if (((key ^ cut.key) >> shift) > 0xff) continue;
      const uint32_t digit = (key >> shift) & 0xff;
      if (digit != run_digit && run_weight != 0) {
        atomicAdd(&bins[run_digit], run_weight);
        run_weight = 0;
      }
      run_digit = digit;
      run_weight += weight_of(values[i]);
    }
    if (run_weight != 0) atomicAdd(&bins[run_digit], run_weight);
    __syncthreads();
    const uint32_t digit = 255 - threadIdx.x;
    const uint32_t weight = team.add_bins(threadIdx.x < 256 ? bins[digit] : 0);
    uint32_t total;
    const uint32_t above = block_prefix_sum(weight, total);
    if (above < cut.needed && cut.needed <= above + weight) found = {cut.key | digit << shift, cut.needed - above};
    __syncthreads();
    cut = found;
    __syncthreads();
    if (cut.needed == 0) break;
  }
  return cut;
}

}  // namespace tandem::cuda
