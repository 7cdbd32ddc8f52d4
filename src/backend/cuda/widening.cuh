#pragma once

// Exact ways from small numbers to pairs of BF16, the tensor cores' operands.

#include "backend/cuda/tensor_cores.cuh"

namespace tandem::cuda {

inline constexpr uint32_t kBf16Ones = 0x3f803f80;

// A selector nibble of 8 + i spreads the sign of byte i.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

__device__ __forceinline__ uint32_t multiply_pairs(uint32_t pair, uint32_t factor, uint32_t addend = 0x80008000) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factor), "r"(addend));
  return result;
}

// Each of these widens the four bytes of a word. Small floats are moved into the low exponent and high mantissa bits
// of a BF16, subnormals and all. Multiplying by a power of two then mends the exponent's bias.

inline constexpr uint32_t kE4m3Factor = 0x7b807b80;

__device__ __forceinline__ uint2 widen_e4m3(uint32_t codes, uint32_t factor = kE4m3Factor) {
  const auto pair = [&](uint32_t selector) {
    return multiply_pairs((permute_bytes(codes, 0, selector) << 4) & 0x87f087f0, factor);
  };
  return {pair(0x9180), pair(0xb3a2)};
}

__device__ __forceinline__ uint2 widen_e2m1(uint32_t codes) {
  // The product puts one copy of a code where its magnitude belongs and one where its sign does.
  const auto pair = [&](uint32_t selector) {
    return multiply_pairs((permute_bytes(codes, 0, selector) * 0x1040) & 0x81c081c0, 0x7e807e80);
  };
  return {pair(0x4140), pair(0x4342)};
}

// Gives code - Zero. The BF16 of 128 + n is 0x4300 + n, and that of 256 follows 255's.
template <int Zero>
__device__ __forceinline__ uint2 widen_integers(uint32_t codes) {
  static_assert(Zero <= 128, "codes are below 128 unless Zero is 128");
  const auto pair = [&](uint32_t selector) {
    const uint32_t raised = permute_bytes(codes, 0x43, selector);
    if (Zero < 128) return multiply_pairs(raised, kBf16Ones, (0xc300 + Zero) * 0x10001U);
    return multiply_pairs(raised & 0x437f437f, kBf16Ones, (raised & 0x00800080) ^ 0xc380c380);
  };
  return {pair(0x4140), pair(0x4342)};
}

__device__ __forceinline__ uint4 join(uint2 first, uint2 second) { return {first.x, first.y, second.x, second.y}; }

}  // namespace tandem::cuda
