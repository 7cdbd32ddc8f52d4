#pragma once

#include "backend/cuda/tensor_cores.cuh"

namespace tandem::cuda {

// Below every score, and finite, so that a row with no keys yet makes no NaN.
inline constexpr float kNoPeak = -1e30F;
inline constexpr float kLog2E = 1.44269504F;

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// FlashAttention's running softmax for a warp's 16 rows, with `Octets` times eight columns of their weighted values.
// Everything is laid out as mma() leaves it, so a lane has parts of rows g and g + 8. Scores come unscaled, and
// `log2_scale` is attention's scale times kLog2E.
template <int Octets>
struct RunningSoftmax {
  float peaks[2] = {kNoPeak, kNoPeak};
  float totals[2] = {};  // each of a row's four lanes has a part
  float mixed[Octets][4] = {};

  // Must see each tile of scores before weigh() does. Far into a long context, few tiles hold a new peak.
  template <int KeyOctets>
  __device__ __forceinline__ void raise_peaks(const float (&scores)[KeyOctets][4], float log2_scale) {
    float highest[2] = {peaks[0], peaks[1]};
#pragma unroll
    for (int i = 0; i < 4 * KeyOctets; ++i) highest[i % 4 / 2] = fmaxf(highest[i % 4 / 2], scores[i / 4][i % 4]);
    if (!__any_sync(kAllLanes, highest[0] > peaks[0] || highest[1] > peaks[1])) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float peak = warp_reduce<4>(highest[r], Max{});
      const float decay = fast_exp2((peaks[r] - peak) * log2_scale);
      peaks[r] = peak;
      totals[r] *= decay;
#pragma unroll
      for (int i = 0; i < 2 * Octets; ++i) mixed[i / 2][2 * r + i % 2] *= decay;
    }
  }

  // The weights of 16 keys, as mma()'s first operand.
  __device__ __forceinline__ uint4 weigh(const float (&first)[4], const float (&second)[4], float log2_scale) {
    const auto pair = [&](const float(&scores)[4], int r) {
      const float shift = -peaks[r] * log2_scale;
      const float low = fast_exp2(scores[2 * r] * log2_scale + shift);
      const float high = fast_exp2(scores[2 * r + 1] * log2_scale + shift);
      totals[r] += low + high;
      return pack_bf16(low, high);
    };
    return {pair(first, 0), pair(first, 1), pair(second, 0), pair(second, 1)};
  }

  // Of row g + 8r. The whole warp must call it.
  [[nodiscard]] __device__ __forceinline__ float total(int r) const { return warp_reduce<4>(totals[r], Sum{}); }

  __device__ __forceinline__ void write(int r, float factor, int columns, float* row) const {
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet) {
      if (8 * octet >= columns) break;
      *reinterpret_cast<float2*>(row + 8 * octet + lane_index() % 4 * 2) = {mixed[octet][2 * r] * factor,
                                                                            mixed[octet][2 * r + 1] * factor};
    }
  }
};

// Hides the keys of a tile from `limits[r]` on from row g + 8r.
template <int KeyOctets>
__device__ __forceinline__ void mask_scores(float (&scores)[KeyOctets][4], const int (&limits)[2]) {
#pragma unroll
  for (int i = 0; i < 4 * KeyOctets; ++i) {
    if (i / 4 * 8 + i % 2 >= limits[i % 4 / 2] - lane_index() % 4 * 2) scores[i / 4][i % 4] = -INFINITY;
  }
}

// Where a lane points load_matrices() or load_transposed() for 16 x 16 values whose rows are `stride` apart. The first
// gives mma()'s first operand, or values by load_transposed(). The second gives keys, as two of its second operands.
__device__ __forceinline__ int rows_first(int stride) { return lane_index() % 16 * stride + lane_index() / 16 * 8; }
__device__ __forceinline__ int columns_first(int stride) {
  return (lane_index() / 16 * 8 + lane_index() % 8) * stride + lane_index() / 8 % 2 * 8;
}

}  // namespace tandem::cuda
