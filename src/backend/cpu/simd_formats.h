#pragma once

// How weights and activations become vectors, written once for any `Isa`. A vector holds one row of a panel in each
// lane, so sums never cross lanes. A strip is as many of a panel's rows as a vector has lanes.

#include <immintrin.h>

#include <concepts>

#include "backend/cpu/kernels.h"
#include "formats/catalog.h"

namespace tandem::cpu {

// 32 activations in 8 bits. The arrays have an entry for each of the format's groups.
struct ByteBlock {
  int8_t codes[kBlockColumns];
  float scale;        // times the format's step
  int32_t starts[2];  // initial values of the integer sums, which cancel the format's zero
  float sums[2];      // of the rounded activations, for the format's offsets
};

// The operations of ScalarLanes, on a strip.
template <class Isa>
struct StripLanes {
  using Word = typename Isa::Words;
  using Real = typename Isa::Floats;

  TANDEM_INLINE static Word load(const std::byte* address) { return load_as<Word>(address); }
  TANDEM_INLINE static Real from_signed(Word word) {
    return __builtin_convertvector(reinterpret_cast<typename Isa::Ints>(word), Real);
  }
  TANDEM_INLINE static Real from_bits(Word word) { return reinterpret_cast<Real>(word); }
  // Code 0, which is 2^-127, becomes zero.
  TANDEM_INLINE static Real from_e8m0(Word code) { return from_bits(code << 23); }
  TANDEM_INLINE static Real from_f16(Word word) { return Isa::widen_f16(word); }
  TANDEM_INLINE static Word gather(const void* table, Word index) { return Isa::gather(table, index); }
  TANDEM_INLINE static Word spread_bits(Word bits) { return Isa::spread_bits(bits); }
  TANDEM_INLINE static Word look_up(ByteTable table, Word indices) {
    return Isa::look_up(_mm_set_epi64x(static_cast<int64_t>(table.high), static_cast<int64_t>(table.low)), indices);
  }
};

// For each format, how activations are encoded and how a line of packed weights becomes vectors.
template <class Isa>
struct SimdFormats {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  template <class F>
  using Strip = PanelRow<F, StripLanes<Isa>>;

  // ---- Floats

  template <class F>
  static constexpr bool kIsE4m3 = std::derived_from<F, E4m3Codes>;

  template <class F>
  static void encode_floats(const float* x, int columns, std::byte* encoded) {
    for (int i = 0; i < columns; i += Isa::kLanes) {
      const Floats raised = load_as<Floats>(x + i) * (kIsE4m3<F> ? Isa::kE4m3InputGain : 1);
      memcpy(encoded + i * sizeof(float), &raised, sizeof raised);
    }
  }

  // Each widen() gives the columns in a strip's part of a line. Their products still need multiplying by scale().

  TANDEM_INLINE static void widen(Bf16Format /*format*/, Words words, Floats (&columns)[2]) {
    columns[0] = reinterpret_cast<Floats>(words << 16);
    columns[1] = reinterpret_cast<Floats>(words & 0xffff0000);
  }
  TANDEM_INLINE static void widen(F16Format /*format*/, Words words, Floats (&columns)[2]) {
    columns[0] = Isa::widen_f16(words);
    columns[1] = Isa::widen_f16(words >> 16);
  }
  TANDEM_INLINE static void widen(F32Format /*format*/, Words words, Floats (&columns)[1]) {
    columns[0] = reinterpret_cast<Floats>(words);
  }
  TANDEM_INLINE static void widen(E4m3Codes /*format*/, Words words, Floats (&columns)[4]) {
    Isa::widen_e4m3(words, columns);
  }

  template <class F>
  TANDEM_INLINE static Floats scale(const Tile& tile, const std::byte* panel, int block, int strip) {
    return F::scale(Strip<F>(tile.shape, panel, strip * Isa::kLanes, block), 0) * (kIsE4m3<F> ? Isa::kE4m3SumGain : 1);
  }

  // Calls use(column, strip, weights) for all that one of a block's lines holds.
  template <class F, class Use>
  TANDEM_INLINE static void widen_line(F format, const std::byte* lines, int line, Use use) {
    constexpr int kLineColumns = kBlockColumns / F::kBlockWords;
#pragma GCC unroll 2
    for (int strip = 0; strip < kPanelRows / Isa::kLanes; ++strip) {
      Floats weights[kLineColumns];
      widen(format, load_as<Words>(lines + line * kLineBytes + strip * sizeof(Words)), weights);
#pragma GCC unroll 4
      for (int i = 0; i < kLineColumns; ++i) use(line * kLineColumns + i, strip, weights[i]);
    }
  }

  // ---- Integers

  // Whether the sums over half of a group's columns fit 16 bits.
  template <class F>
  static constexpr bool kHasSmallSums = F::kZero + F::kReach < 128 && 16 / F::kGroups * F::kReach * 127 <= INT16_MAX;

  __attribute__((noinline)) static void encode_bytes(const float* x, int columns, ByteBlock* block, int zero,
                                                     float step, int groups, bool small_sums) {
    for (const float* end = x + columns; x < end; x += kBlockColumns, ++block) {
      __m256 parts[4];
      __m256 peaks = _mm256_setzero_ps();
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        parts[i] = _mm256_loadu_ps(x + 8 * i);
        peaks = _mm256_max_ps(peaks, _mm256_andnot_ps(_mm256_set1_ps(-0.0F), parts[i]));
      }
      peaks = _mm256_max_ps(peaks, _mm256_permute2f128_ps(peaks, peaks, 1));
      peaks = _mm256_max_ps(peaks, _mm256_permute_ps(peaks, 0x4e));
      const float peak = greater(greater(peaks[0], peaks[1]), 1e-30F);
      const __m256 inverse = _mm256_set1_ps(127 / peak);
      const auto rounded = [&](int i) { return _mm256_cvtps_epi32(_mm256_mul_ps(parts[i], inverse)); };
      __m256i codes =
          _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)), _mm256_packs_epi32(rounded(2), rounded(3)));
      codes = _mm256_permutevar8x32_epi32(codes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
      memcpy(block->codes, &codes, sizeof codes);
      const float unit = peak * (1 / 127.0F);
      block->scale = unit * step;

      // For each group, the sums over the first two and over the last two codes of its quads.
      __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), codes);
      pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4e));
      pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xb1));
      if (groups == 1) pairs = _mm256_add_epi16(pairs, _mm256_permute2x128_si256(pairs, pairs, 1));
      const int32_t of_group[2] = {_mm256_cvtsi256_si32(pairs), _mm256_extract_epi32(pairs, 4)};
#pragma GCC unroll 2
      for (int group = 0; group < 2; ++group) {
        const int front = static_cast<int16_t>(of_group[group]);
        const int back = of_group[group] >> 16;
        block->starts[group] = Isa::start_of_sums(-zero * front, -zero * back, small_sums);
        block->sums[group] = static_cast<float>(front + back) * unit;
      }
    }
  }

  template <class F>
  static void encode_for_integers(const float* x, int columns, std::byte* encoded) {
    encode_bytes(x, columns, reinterpret_cast<ByteBlock*>(encoded), F::kZero, F::kStep, F::kGroups, kHasSmallSums<F>);
  }
};

}  // namespace tandem::cpu
