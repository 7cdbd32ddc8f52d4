#pragma once

// Loops over FP32 and BF16 vectors, written once for any `Isa` (see avx2.cpp). An Isa lives in an unnamed namespace,
// so no code built for one instruction set can be linked in place of another's.

#include <immintrin.h>

#include "backend/cpu/kernels.h"
#include "backend/views.h"

namespace tandem::cpu {

// The entries of Kernels that are not matrix products: SwiGLU, the inner loops of attention, and the RAM probe.
template <class Isa>
struct SimdVectors {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = Isa::kLanes;

  TANDEM_INLINE static Floats load(const void* address) { return load_as<Floats>(address); }
  TANDEM_INLINE static void store(float* address, Floats value) { memcpy(address, &value, sizeof value); }
  TANDEM_INLINE static Floats splat(float value) { return value - Floats{}; }

  // Or g++ reorders the additions, and runs out of registers.
  template <class Vector>
  TANDEM_INLINE static void keep_in_register(Vector& sum) {
    asm volatile("" : "+v"(sum));
  }

  // For x up to 87; zero far below. Relative error under 3e-7.
  TANDEM_INLINE static Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23F;
    const Floats shifted = x * 1.44269504F + kRounder;  // its low bits are round(x / ln 2)
    const Floats twos = shifted - kRounder;
    const Floats r = x - twos * 0.693359375F + twos * 2.12194440e-4F;
    const Floats series =
        1 + r * (1 + r * (0.5F + r * (1 / 6.0F + r * (1 / 24.0F + r * (1 / 120.0F + r * (1 / 720.0F))))));
    const auto power = reinterpret_cast<Floats>((reinterpret_cast<Ints>(shifted) + 127) << 23);
    return x < -87 ? Floats{} : series * power;
  }

  static float dot(const float* a, const float* b, int length) {
    Floats sums[4] = {};
    int i = 0;
    for (; i + 4 * kLanes <= length; i += 4 * kLanes) {
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) sums[part] += load(a + i + part * kLanes) * load(b + i + part * kLanes);
    }
    for (; i < length; i += kLanes) sums[0] += load(a + i) * load(b + i);
    return Isa::sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  static void swiglu(const float* gate, const float* up, float limit, int length, float* out) {
    for (int i = 0; i < length; i += kLanes) {
      Floats g = load(gate + i);
      Floats u = load(up + i);
      g = g > limit ? splat(limit) : g;
      u = u > limit ? splat(limit) : u;
      u = u < -limit ? splat(-limit) : u;
      store(out + i, g / (1 + exp(g < -87 ? splat(87) : -g)) * u);
    }
  }

  static void add_scaled(const float* x, float scale, int length, float* out) {
    for (int i = 0; i < length; i += kLanes) store(out + i, load(out + i) + scale * load(x + i));
  }

  static float exponentiate(float* x, int length, float shift) {
    Floats sums{};
    int i = 0;
    for (; i + kLanes <= length; i += kLanes) {
      const Floats value = exp(load(x + i) - shift);
      store(x + i, value);
      sums += value;
    }
    float sum = Isa::sum(sums);
    for (; i < length; ++i) {
      x[i] = exp(splat(x[i] - shift))[0];
      sum += x[i];
    }
    return sum;
  }

  static void widen_entry(const uint8_t* codes, const uint8_t* scales, int length, Bf16* out) {
    using Bytes = uint8_t __attribute__((vector_size(8)));
    using Halves = uint16_t __attribute__((vector_size(16)));
    for (int i = 0; i < length; i += 8) {
      const auto code = __builtin_convertvector(load_as<Bytes>(codes + i), Halves);
      // As FP16, whose bias is larger by 8.
      const __m256 values = _mm256_cvtph_ps(reinterpret_cast<__m128i>((code + (code & 0x80)) << 7)) *
                            float_of((scales[i / kCacheScaleRun] + 8U) << 23);
      const __m256i bits = _mm256_srli_epi32(_mm256_castps_si256(values), 16);
      const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1));
      memcpy(out + i, &packed, sizeof packed);
    }
  }

  template <int Heads, int Keys>
  TANDEM_INLINE static void score_block(const float* queries, int dim, const Bf16* const* keys, int count,
                                        float* scores) {
    Floats sums[Heads * Keys] = {};
    for (int i = 0; i < dim; i += kLanes) {
#pragma GCC unroll 8
      for (int cell = 0; cell < Heads * Keys; ++cell) {
        sums[cell] += load(queries + cell / Keys * dim + i) * Isa::widen(keys[cell % Keys] + i);
      }
    }
#pragma GCC unroll 8
    for (int cell = 0; cell < Heads * Keys; ++cell) scores[cell / Keys * count + cell % Keys] = Isa::sum(sums[cell]);
  }

  template <int Heads>
  static void score_heads(const float* queries, int dim, const Bf16* const* keys, int count, float* scores) {
    int key = 0;
    for (; key + 2 <= count; key += 2) score_block<Heads, 2>(queries, dim, keys + key, count, scores + key);
    if (key < count) score_block<Heads, 1>(queries, dim, keys + key, count, scores + key);
  }

  static void score_keys(const float* queries, int heads, int dim, const Bf16* const* keys, int count, float* scores) {
    int h = 0;
    for (; h + 4 <= heads; h += 4) score_heads<4>(queries + h * dim, dim, keys, count, scores + h * count);
    for (; h + 2 <= heads; h += 2) score_heads<2>(queries + h * dim, dim, keys, count, scores + h * count);
    if (h < heads) score_heads<1>(queries + h * dim, dim, keys, count, scores + h * count);
  }

  template <int Heads>
  static void mix_heads(const float* weights, int dim, const Bf16* const* values, int count, float* out) {
    constexpr int kParts = 16 / kLanes;
    for (int i = 0; i < dim; i += 16) {
      Floats sums[Heads * kParts] = {};
      for (int key = 0; key < count; ++key) {
#pragma GCC unroll 8
        for (int cell = 0; cell < Heads * kParts; ++cell) {
          sums[cell] += weights[cell / kParts * count + key] * Isa::widen(values[key] + i + cell % kParts * kLanes);
        }
      }
#pragma GCC unroll 8
      for (int cell = 0; cell < Heads * kParts; ++cell) {
        float* target = out + cell / kParts * dim + i + cell % kParts * kLanes;
        store(target, load(target) + sums[cell]);
      }
    }
  }

  static void mix_values(const float* weights, int heads, int dim, const Bf16* const* values, int count, float* out) {
    int h = 0;
    for (; h + 4 <= heads; h += 4) mix_heads<4>(weights + h * count, dim, values, count, out + h * dim);
    for (; h + 2 <= heads; h += 2) mix_heads<2>(weights + h * count, dim, values, count, out + h * dim);
    if (h < heads) mix_heads<1>(weights + h * count, dim, values, count, out + h * dim);
  }

  // The state is in strips of [keys, kWidth values], which are independent and each fit the first-level cache.
  static void delta_step(const DeltaToken& token, float* state, float* out) {
    constexpr int kParts = 4;
    constexpr int kWidth = kParts * kLanes;
    for (int first = 0; first < kDeltaHeadDim; first += kWidth, state += kWidth * kDeltaHeadDim) {
      Floats deltas[kParts] = {};
      for (int key = 0; key < kDeltaHeadDim; ++key) {
        const float decayed_key = token.decays[key] * token.key[key];
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part)
          deltas[part] += decayed_key * load(state + key * kWidth + part * kLanes);
      }
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part)
        deltas[part] = token.beta * (load(token.value + first + part * kLanes) - deltas[part]);
      Floats sums[kParts] = {};
      for (int key = 0; key < kDeltaHeadDim; ++key) {
        const float query_value = token.query[key];
        const float key_value = token.key[key];
        const float decay = token.decays[key];
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part) {
          float* cell = state + key * kWidth + part * kLanes;
          const Floats updated = decay * load(cell) + key_value * deltas[part];
          store(cell, updated);
          sums[part] += query_value * updated;
        }
      }
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) store(out + first + part * kLanes, token.scale * sums[part]);
    }
  }

  static float read_memory(const std::byte* memory, int runs, size_t spacing, size_t length, size_t prefetch) {
    Ints checksum{};
    for (size_t offset = 0; offset < length; offset += kLineBytes) {
      for (int run = 0; run < runs; ++run) {
        const std::byte* line = memory + run * spacing + offset;
        if (prefetch != 0) _mm_prefetch(line + prefetch, _MM_HINT_T1);
#pragma GCC unroll 2
        for (size_t part = 0; part < kLineBytes; part += sizeof(Ints)) checksum ^= load_as<Ints>(line + part);
      }
    }
    return Isa::sum(reinterpret_cast<Floats>(checksum));
  }
};

}  // namespace tandem::cpu
