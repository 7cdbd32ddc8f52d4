#pragma once

#include "backend/cuda/device.cuh"

namespace tandem::cuda {

// A block's RMS norm of one row. A thread keeps its first quads in registers, which is all of them for usual widths.
class RowNorm {
 public:
  static constexpr int kHeld = 2;
  static constexpr int kMostThreads = 1024;

  static int threads_for(int width) { return lesser(round_up(ceil_div(width, 4 * kHeld), kWarp), kMostThreads); }

  // May come before await_earlier_kernels().
  __device__ __forceinline__ RowNorm(const float* weight, int width) : weight_(weight), width_(width) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) weights_[i] = quad_at(weight, min(column(i), width - 4));
  }

  // The first column of this thread's i-th quad.
  __device__ __forceinline__ static int column(int i) { return 4 * (i * blockDim.x + threadIdx.x); }

  // `held` is this thread's first quads, with zeros beyond the row, and make(column) gives each of the others.
  template <class Make>
  __device__ __forceinline__ void write(const float4 (&held)[kHeld], const Make& make, float epsilon,
                                        float* out) const {
    float squares = 0;
#pragma unroll
    for (const float4& quad : held) squares += dot(quad, quad);
#pragma unroll 1
    for (int i = kHeld; column(i) < width_; ++i) {
      const float4 quad = quad_at(out, column(i)) = make(column(i));
      squares += dot(quad, quad);
    }
    const float factor = rsqrtf(__fdividef(block_reduce(squares, Sum{}), width_) + epsilon);
    const auto weighted = [&](float4 x, float4 w) {
      return float4{x.x * factor * w.x, x.y * factor * w.y, x.z * factor * w.z, x.w * factor * w.w};
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (column(i) < width_) quad_at(out, column(i)) = weighted(held[i], weights_[i]);
    }
#pragma unroll 1
    for (int i = kHeld; column(i) < width_; ++i)
      quad_at(out, column(i)) = weighted(quad_at(out, column(i)), quad_at(weight_, column(i)));
  }

 private:
  const float* weight_;
  int width_;
  float4 weights_[kHeld];
};

}  // namespace tandem::cuda
