#pragma once

// How weights and activations become vectors, written once for any `Isa`. A vector holds one row of a panel in each
// lane, so sums never cross lanes. A strip is as many of a panel's rows as a vector has lanes.

#include <immintrin.h>

#include "backend/cpu/kernels.h"

namespace tandem::cpu {

// 32 activations in 8 bits.
struct ByteBlock {
  // Of each 8 columns the even ones, then the odd ones: the low and the high nibbles of an MXFP4 word.
  int8_t codes[kBlockColumns];
  float scale;
  int32_t start;  // initial value of the integer sums; cancels the offset that makes the weights unsigned
};

inline constexpr int kFp4Offset = 12;  // 2 * E2M1 + 12 lies in 0..24

template <class Isa>
struct SimdFormats {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static void encode_floats(const float* x, int columns, std::byte* encoded) {
    memcpy(encoded, x, columns * sizeof(float));
  }

  static void encode_for_fp8(const float* x, int columns, std::byte* encoded) {
    for (int i = 0; i < columns; i += Isa::kLanes) {
      const Floats raised = load_as<Floats>(x + i) * Isa::kE4m3InputGain;
      memcpy(encoded + i * sizeof(float), &raised, sizeof raised);
    }
  }

  static void encode_bytes(const float* x, int columns, std::byte* encoded) {
    auto* block = reinterpret_cast<ByteBlock*>(encoded);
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
      codes = _mm256_shuffle_epi8(
          codes, _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15)));
      memcpy(block->codes, &codes, sizeof codes);
      block->scale = peak / (127 * 2);  // the weights' codes are doubled

      // The offset's share in the sums over the first two and the last two bytes of all words.
      const __m256i shares = _mm256_maddubs_epi16(_mm256_set1_epi8(kFp4Offset), codes);
      __m128i halves = _mm_add_epi16(_mm256_castsi256_si128(shares), _mm256_extracti128_si256(shares, 1));
      halves = _mm_add_epi16(halves, _mm_shuffle_epi32(halves, 0x4e));
      halves = _mm_add_epi16(halves, _mm_shuffle_epi32(halves, 0xb1));
      block->start = Isa::start_of_sums(_mm_cvtsi128_si32(_mm_sub_epi16(_mm_setzero_si128(), halves)));
    }
  }

  // Each widen() gives the columns in a strip's part of a line. Their products still need multiplying by scale().

  TANDEM_INLINE static void widen(Bf16Format /*format*/, Ints words, Floats (&columns)[2]) {
    columns[0] = reinterpret_cast<Floats>(words << 16);
    columns[1] = reinterpret_cast<Floats>(words & ~0xffff);
  }
  TANDEM_INLINE static float scale(Bf16Format /*format*/, const std::byte* /*panel*/, int /*columns*/, int /*block*/) {
    return 1;
  }

  TANDEM_INLINE static void widen(Fp8Format /*format*/, Ints words, Floats (&columns)[4]) {
    Isa::widen_e4m3(words, columns);
  }
  TANDEM_INLINE static float scale(Fp8Format /*format*/, const std::byte* panel, int columns, int block) {
    return Fp8Format::raw_scale(panel, columns, 0, block) * Isa::kE4m3SumGain;
  }

  // Calls use(column, strip, weights) for all that one of a block's lines holds.
  template <class F, class Use>
  TANDEM_INLINE static void widen_line(F format, const std::byte* lines, int line, Use use) {
    constexpr int kLineColumns = kBlockColumns / F::kLines;
#pragma GCC unroll 2
    for (int strip = 0; strip < kPanelRows / Isa::kLanes; ++strip) {
      Floats weights[kLineColumns];
      widen(format, load_as<Ints>(lines + line * kLineBytes + strip * sizeof(Ints)), weights);
#pragma GCC unroll 4
      for (int i = 0; i < kLineColumns; ++i) use(line * kLineColumns + i, strip, weights[i]);
    }
  }

  // One block of a strip of MXFP4, in bytes that match a ByteBlock's codes four by four.
  struct ByteStrip {
    Ints words[8];
    Floats scales;
  };

  TANDEM_INLINE static ByteStrip unpack_fp4(const std::byte* panel, int block, int first_row) {
    const __m128i unsigned_values =
        _mm_add_epi8(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), _mm_set1_epi8(kFp4Offset));
    const std::byte* lines = panel + Mxfp4Format::block_offset(block) + 4 * first_row;
    ByteStrip strip;
#pragma GCC unroll 4
    for (int line = 0; line < 4; ++line) {
      const auto words = load_as<Ints>(lines + line * kLineBytes);
      strip.words[2 * line] = Isa::look_up(unsigned_values, words & 0x0f0f0f0f);
      strip.words[2 * line + 1] = Isa::look_up(unsigned_values, (words >> 4) & 0x0f0f0f0f);
    }
    // Scale code 0, which is 2^-127, becomes zero.
    const auto exponents = load_as<Ints>(panel + Mxfp4Format::scale_line_offset(block) + 4 * first_row);
    strip.scales = reinterpret_cast<Floats>(((exponents >> (8 * (block % 4))) & 0xff) << 23);
    return strip;
  }
};

}  // namespace tandem::cpu
