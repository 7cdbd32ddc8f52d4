#pragma once

// How each format's blocks become tensor-core operands. Lane (g, t) takes columns 8t..8t+7 of panel rows 2g and
// 2g + 1. Codes are widened to BF16 exactly, and scales multiply the FP32 sums, so no weight is rounded.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {

// A selector nibble of 8 + i spreads the sign of byte i.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Small floats are moved into the low exponent and high mantissa bits of a BF16, subnormals and all. Multiplying by
// a power of two then mends the exponent's bias.
__device__ __forceinline__ uint32_t rebias(uint32_t pair, uint32_t factor) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factor), "r"(0x80008000));
  return result;
}

__device__ __forceinline__ uint4 widen(Bf16Format, const uint32_t (&words)[4]) {
  return {words[0], words[1], words[2], words[3]};
}

__device__ __forceinline__ uint4 widen(Fp8Format, const uint32_t (&words)[2]) {
  const auto pair = [](uint32_t word, uint32_t selector) {
    return rebias((permute_bytes(word, 0, selector) << 4) & 0x87f087f0, 0x7b807b80);
  };
  return {pair(words[0], 0x9180), pair(words[0], 0xb3a2), pair(words[1], 0x9180), pair(words[1], 0xb3a2)};
}

__device__ __forceinline__ uint4 widen(Mxfp4Format, const uint32_t (&words)[1]) {
  const uint32_t even = words[0] & 0x0f0f0f0f;
  const uint32_t odd = (words[0] >> 4) & 0x0f0f0f0f;
  // The product puts one copy of a code where its magnitude belongs and one where its sign does.
  const auto pair = [&](uint32_t selector) {
    return rebias((permute_bytes(even, odd, selector) * 0x1040) & 0x81c081c0, 0x7e807e80);
  };
  return {pair(0x8480), pair(0x8581), pair(0x8682), pair(0x8783)};
}

struct Operand {
  uint4 rows[2];
  float scales[2];

  __device__ __forceinline__ void multiply_add(float (&sums)[4], uint4 x) const {
    float block[4] = {};
    mma32(block, rows[0], rows[1], x);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += block[i] * scales[i / 2];
  }
};

inline constexpr int kChunkBlocks = 4;
inline constexpr int kChunkColumns = kChunkBlocks * kBlockColumns;

// A lane's share of four blocks, as loaded. Loading and widening are apart so that several loads can be in flight.
template <class F>
class Chunk {
 public:
  __device__ static uint32_t bytes() { return F::block_offset(kChunkBlocks) - F::block_offset(0); }

  // A block beyond the panel's end is not loaded. It keeps finite values, and its inputs are zeros.
  __device__ __forceinline__ void load_block(const std::byte* panel, int columns, int chunk, int i) {
    const std::byte* lines = panel + (chunk * bytes() + lane_index() % 4 * kWords * kLineBytes + 4 * first_row());
    if (i * kBlockColumns >= columns - chunk * kChunkColumns) return;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const uint2 both = __ldg(reinterpret_cast<const uint2*>(lines + F::block_offset(i) + word * kLineBytes));
      words_[i][0][word] = both.x;
      words_[i][1][word] = both.y;
    }
  }

  __device__ __forceinline__ void load_scales(const std::byte* panel, int columns, int chunk) {
    __builtin_assume(__isGlobal(panel) && chunk >= 0 && columns > 0);
    if (chunk * kChunkColumns >= columns) return;
    scales_[0] = F::raw_scale(panel, columns, first_row(), chunk * kChunkBlocks);
    scales_[1] = F::raw_scale(panel, columns, first_row() + 1, chunk * kChunkBlocks);
  }

  __device__ __forceinline__ void load(const std::byte* panel, int columns, int chunk) {
    load_scales(panel, columns, chunk);
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) load_block(panel, columns, chunk, i);
  }

  // Of the lane's first or second row.
  __device__ __forceinline__ float scale(int row, int i) const { return F::scale(scales_[row], i); }

  __device__ __forceinline__ Operand operand(int i) const {
    return {{widen(F{}, words_[i][0]), widen(F{}, words_[i][1])}, {scale(0, i), scale(1, i)}};
  }

 private:
  static constexpr int kWords = F::kLines / 4;
  __device__ static int first_row() { return lane_index() / 4 * 2; }

  uint32_t words_[kChunkBlocks][2][kWords] = {};
  typename F::RawScale scales_[2] = {};
};

}  // namespace tandem::cuda
