#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "base/portable.h"

namespace tandem {

// Reads a value that need not be aligned.
template <class T>
TANDEM_INLINE T load_as(const void* address) {
  T value;
  memcpy(&value, address, sizeof value);
  return value;
}

TANDEM_INLINE uint32_t bits_of(float value) { return load_as<uint32_t>(&value); }
TANDEM_INLINE float float_of(uint32_t bits) { return load_as<float>(&bits); }

// The bits of a bfloat16.
enum class Bf16 : uint16_t {};

TANDEM_INLINE float to_float(Bf16 value) { return float_of(static_cast<uint32_t>(value) << 16); }

// Rounds to nearest, ties to even. NaN stays NaN.
TANDEM_INLINE Bf16 to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return static_cast<Bf16>(0x7fc0);
  return static_cast<Bf16>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

// The decoders leave out the codes of NaN and infinity, which loading refuses.

// Of the low 16 bits.
TANDEM_INLINE float decode_f16(uint32_t code) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(code)));
  return value;
#else
  const uint32_t magnitude = code & 0x7fff;
  const float value =
      magnitude < 1024 ? static_cast<float>(magnitude) * 0x1p-24F : float_of((magnitude + (112 << 10)) << 13);
  return (code & 0x8000) != 0 ? -value : value;
#endif
}

TANDEM_INLINE float decode_e8m0(uint32_t code) { return float_of(greater(code << 23, 0x00400000U)); }

TANDEM_INLINE float decode_e4m3(uint32_t code) {
  const uint32_t magnitude = code & 0x7f;
  const float value =
      magnitude < 8 ? static_cast<float>(magnitude) * 0x1p-9F : float_of((magnitude + (120 << 3)) << 20);
  return (code & 0x80) != 0 ? -value : value;
}

// Exact, and quicker than a division.
TANDEM_INLINE float reciprocal_of_power_of_two(float power) { return float_of(0x7f000000 - bits_of(power)); }

// A small float type that activations are rounded through, with a power-of-two scale for each run of values.
struct MiniFloat {
  int mantissa_bits;
  float smallest_normal;
  float largest;
  float least_peak;  // keeps the scale of an all-zero run finite

  [[nodiscard]] TANDEM_INLINE float scale_for(float peak) const {
    const uint32_t bits = bits_of(fmaxf(peak, least_peak) * (1 / largest));
    return float_of((bits + 0x007fffff) & 0x7f800000);
  }

  // To nearest, ties to even.
  [[nodiscard]] TANDEM_INLINE float round(float value, float scale) const {
    const float scaled = value * reciprocal_of_power_of_two(scale);
    const float binade = fmaxf(float_of(bits_of(scaled) & 0x7f800000), smallest_normal);
    const float step = binade / static_cast<float>(1 << mantissa_bits);
    return rintf(scaled * reciprocal_of_power_of_two(step)) * step * scale;
  }
};

TANDEM_INLINE constexpr MiniFloat e4m3() { return {3, 0x1p-6F, 448, 1e-4F}; }
TANDEM_INLINE constexpr MiniFloat e2m1() { return {1, 1, 6, 6 * 0x1p-126F}; }

// The code nearest to value / scale, which is at most 448 in size. NaN becomes 448's.
TANDEM_INLINE uint8_t to_e4m3(float value, float scale) {
  const float size = fminf(fabsf(e4m3().round(value * reciprocal_of_power_of_two(scale), 1)), 448);
  const uint32_t magnitude = size < 0x1p-6F ? static_cast<uint32_t>(size * 0x1p9F) : (bits_of(size) >> 20) - (120 << 3);
  return static_cast<uint8_t>(magnitude | (bits_of(value) >> 24 & 0x80));
}

}  // namespace tandem
