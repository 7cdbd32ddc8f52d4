#pragma once

// What kernels share: launching, reductions, and wrappers of PTX instructions.

#include <cuda_bf16.h>

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

template <class... Params, class... Args>
void launch(const char* name, void (*kernel)(Params...), const Queue& queue, dim3 grid, int threads,
            size_t shared_bytes, const Args&... args) {
  if (shared_bytes > 32 * 1024) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), name);
    require(attributes.sharedSizeBytes + shared_bytes <= kPortableSharedBytes,
            "a kernel fits every GPU's shared memory");
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes)),
          name);
  }
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, queue.stream, &overlap, queue.overlap_launches};
  check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

// With GpuKernels::overlap_launches a kernel starts while the one before it is still running, which hides its launch.
// So every thread of every kernel on the main queue calls this before it touches anything but constant weights.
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

// The sum over the threads before this one.
__device__ __forceinline__ uint32_t block_prefix_sum(uint32_t value, uint32_t& total) {
  __shared__ uint32_t of_warp[kWarp];
  uint32_t inclusive = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, inclusive, distance);
    if (lane_index() >= distance) inclusive += earlier;
  }
  if (lane_index() == kWarp - 1) of_warp[warp_index()] = inclusive;
  __syncthreads();
  const uint32_t warp_total = lane_index() < blockDim.x / kWarp ? of_warp[lane_index()] : 0;
  total = warp_reduce(warp_total, Sum{});
  const uint32_t before = warp_reduce(lane_index() < warp_index() ? warp_total : 0, Sum{});
  __syncthreads();
  return before + inclusive - value;
}

// ---- Ordering floats as integers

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

struct Cut {
  uint32_t key;     // the highest order_key() at which the weights, summed downwards, reach the target; else 0
  uint32_t needed;  // of the weight at exactly that key
};

// A radix search by a block of at least 256 threads.
template <class Weight>
__device__ Cut find_cut(const float* values, int count, uint32_t target, Weight weight_of) {
  __shared__ uint32_t bins[256];
  __shared__ Cut found;
  Cut cut{0, target};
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
    const uint32_t weight = threadIdx.x < 256 ? bins[digit] : 0;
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

// ---- Tensor cores

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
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

// Starts copying 16 bytes to shared memory, or zeros if not `valid`.
__device__ __forceinline__ void copy_async(void* destination, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(destination)), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace tandem::cuda
