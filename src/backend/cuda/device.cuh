#pragma once

// What kernels share: launching and reductions.

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

template <class... Params, class... Args>
void launch(const char* name, void (*kernel)(Params...), const Queue& queue, dim3 grid, int threads,
            size_t shared_bytes, const Args&... args) {
  if (shared_bytes > 24 * 1024) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), name);
    require(attributes.sharedSizeBytes + shared_bytes <= kPortableSharedBytes,
            "a kernel fits every GPU's shared memory");
    // The limit is the same for every launch, as a rank that shares this GPU may be about to make a larger one.
    const auto limit = static_cast<int>(kPortableSharedBytes - attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), name);
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, queue.stream, &overlap, queue.overlap_launches};
  check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

// With GpuKernels::overlap_launches a kernel starts while the one before it is still running, which hides its launch.
// So every thread of every kernel on the main queue calls this before it ends, and before it touches anything but
// constants. Kernels further back have ended by the time that it starts, and __ldcg() can read their results early.
__device__ __forceinline__ void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Has a block bring constant weights towards it, so that they are near when the kernel before has finished.
__device__ __forceinline__ void prefetch(const float* values, int count) {
  for (int i = threadIdx.x * 8; values != nullptr && i < count; i += blockDim.x * 8) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(values + i));
  }
}

// Whether rows can be read and written 16 bytes at a time.
inline bool vectorizable(Rows rows) { return reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && rows.stride % 4 == 0; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarp; }

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }
__device__ __forceinline__ float4 add_times(float4 sum, float factor, float4 x) {
  return {sum.x + factor * x.x, sum.y + factor * x.y, sum.z + factor * x.z, sum.w + factor * x.w};
}
__device__ __forceinline__ float4 times(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
// The four floats from an aligned column on.
__device__ __forceinline__ float4& quad_at(float* row, int column) { return *reinterpret_cast<float4*>(row + column); }
__device__ __forceinline__ float4 quad_at(const float* row, int column) {
  return *reinterpret_cast<const float4*>(row + column);
}

// Within a few units of the last place, and with a fraction of sigmoid()'s instructions.
__device__ __forceinline__ float fast_sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// The hardware's sine is exact enough only near zero, so whole turns are taken off first.
__device__ __forceinline__ void sine_and_cosine(float angle, float& sine, float& cosine) {
  const float turns = rintf(angle * 0.159154943F);
  __sincosf(fmaf(turns, 1.74845553e-7F, fmaf(turns, -6.28318548F, angle)), &sine, &cosine);
}

// ---- Reductions. Every thread gets the result.

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Over each run of `Lanes` lanes.
template <int Lanes = kWarp, class T, class Op>
__device__ __forceinline__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Zero must be neutral for `op`, unless the block has 32 warps.
template <class T, class Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
  __shared__ T of_warp[kWarp];
  value = warp_reduce(value, op);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  value = warp_reduce(lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : T{}, op);
  __syncthreads();
  return value;
}

// The sum over this lane and those before it.
__device__ __forceinline__ uint32_t warp_inclusive_sum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum over the threads before this one.
__device__ __forceinline__ uint32_t block_prefix_sum(uint32_t value, uint32_t& total) {
  __shared__ uint32_t of_warp[kWarp];
  const uint32_t inclusive = warp_inclusive_sum(value);
  if (lane_index() == kWarp - 1) of_warp[warp_index()] = inclusive;
  __syncthreads();
  const uint32_t warp_total = lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : 0;
  total = warp_reduce(warp_total, Sum{});
  const uint32_t before = warp_reduce(lane_index() < warp_index() ? warp_total : 0, Sum{});
  __syncthreads();
  return before + inclusive - value;
}

}  // namespace tandem::cuda
