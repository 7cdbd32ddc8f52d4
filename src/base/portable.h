#pragma once

// Marks a function for both host and GPU. Always inlined: files built for different instruction sets must not
// share a copy.
#ifdef __CUDACC__
#define TANDEM_INLINE __host__ __device__ __forceinline__
#else
#define TANDEM_INLINE inline __attribute__((always_inline))
#endif

namespace tandem {

template <class T>
TANDEM_INLINE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
TANDEM_INLINE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
TANDEM_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TANDEM_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace tandem
