#pragma once

// The tensor cores' instructions, and the loads that feed them.

#include <cuda_bf16.h>

#include "backend/cuda/device.cuh"

namespace tandem::cuda {

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// Two floats at an aligned address.
__device__ __forceinline__ uint32_t load_pair_as_bf16(const float* values) {
  const float2 pair = *reinterpret_cast<const float2*>(values);
  return pack_bf16(pair.x, pair.y);
}

// Eight floats at an aligned address, or zeros if not `valid`.
__device__ __forceinline__ uint4 load_as_bf16(const float* values, bool valid = true) {
  const float4 a = valid ? reinterpret_cast<const float4*>(values)[0] : float4{};
  const float4 b = valid ? reinterpret_cast<const float4*>(values)[1] : float4{};
  return {pack_bf16(a.x, a.y), pack_bf16(a.z, a.w), pack_bf16(b.x, b.y), pack_bf16(b.z, b.w)};
}

// c[16, 8] += a[16, 16] * b[16, 8]. With g = lane / 4 and t = lane % 4, a lane holds c[g, 2t..2t+1] and then
// c[g + 8, 2t..2t+1]; rows g (x, z) and g + 8 (y, w) of a; and column g of b.
__device__ __forceinline__ void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same over 32 columns, of which lane (g, t) brings columns 8t..8t+7 of a's rows g and g + 8 and of b's column g.
// A sum does not care about the order of its terms, so each operand is one plain 16-byte load.
__device__ __forceinline__ void mma32(float (&c)[4], uint4 upper, uint4 lower, uint4 b) {
  mma(c, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  mma(c, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Rows of BF16 in shared memory have this many more columns, which spreads eight of them over all banks.
inline constexpr int kRowPadding = 8;

// Four 8 x 8 matrices from shared memory. Each lane names one row.
__device__ __forceinline__ uint4 load_matrices(const Bf16* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

__device__ __forceinline__ uint4 load_transposed(const Bf16* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

// Starts copying 16 bytes to shared memory, or zeros if not `valid`.
__device__ __forceinline__ void copy_async(void* destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

// The same if `wanted`, without a branch. Unless `valid`, the source need not exist.
__device__ __forceinline__ void copy_async_if(bool wanted, void* destination, const void* source, bool valid) {
  asm volatile(
      "{.reg .pred wanted, zeros; setp.ne.b32 wanted, %3, 0; setp.eq.b32 zeros, %2, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros;}" ::"r"(shared_address(destination)),
      "l"(source), "r"(static_cast<int>(valid)), "r"(static_cast<int>(wanted))
      : "memory");
}

template <int Bytes>
__device__ __forceinline__ void copy_few_async(void* destination, const void* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(valid ? Bytes : 0), "n"(Bytes)
               : "memory");
}

__device__ __forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Until only the latest few groups are under way.
template <int Left>
__device__ __forceinline__ void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Left) : "memory");
}
__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace tandem::cuda
