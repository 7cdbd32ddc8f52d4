#pragma once

// Reads cache entries as BF16, an octet of eight columns at a time.

#include "backend/cuda/widening.cuh"

namespace tandem::cuda {

__device__ __forceinline__ uint4 widen_octet(uint2 codes, uint32_t e8m0) {
  const uint32_t scale = e8m0 * 0x00800080U;
  const uint4 values = join(widen_e4m3(codes.x), widen_e4m3(codes.y));
  return {multiply_pairs(values.x, scale), multiply_pairs(values.y, scale), multiply_pairs(values.z, scale),
          multiply_pairs(values.w, scale)};
}

__device__ __forceinline__ uint4 load_octet(const PagedCache& cache, std::byte* entry, int column) {
  if (column >= cache.fp8_width) return *reinterpret_cast<const uint4*>(cache.bf16_at(entry, column));
  return widen_octet(*reinterpret_cast<const uint2*>(cache.code_at(entry, column)), *cache.scale_at(entry, column));
}

// Starts copying an octet to its place in shared memory, or zeros if not `valid`. An FP8 one arrives as its codes and
// the word that holds their scale. After await_copies(), the same thread must then call widen_fetched().
__device__ __forceinline__ void fetch_octet(Bf16* place, const PagedCache& cache, std::byte* entry, int column,
                                            bool valid) {
  if (column >= cache.fp8_width) return copy_async(place, cache.bf16_at(entry, column), valid);
  copy_few_async<8>(place, cache.code_at(entry, column), valid);
  copy_few_async<4>(place + 4, cache.scale_at(entry, column & -(4 * kCacheScaleRun)), valid);
}

__device__ __forceinline__ void widen_fetched(Bf16* place, const PagedCache& cache, int column) {
  if (column >= cache.fp8_width) return;
  uint4& octet = *reinterpret_cast<uint4*>(place);
  const uint4 raw = octet;
  octet = widen_octet({raw.x, raw.y}, raw.z >> (column / kCacheScaleRun % 4 * 8) & 0xff);
}

}  // namespace tandem::cuda
