#pragma once

// Matrix products, written once for any `Isa`. A vector holds one row of a panel in each lane, so sums never cross
// lanes. A strip is as many of a panel's rows as a vector has lanes.

#include <immintrin.h>

#include "backend/cpu/prefetch.h"
#include "backend/cpu/simd_vectors.h"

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
struct SimdProducts : SimdVectors<Isa> {
  using Vectors = SimdVectors<Isa>;
  using typename Vectors::Floats;
  using typename Vectors::Ints;
  using Vectors::kLanes;
  using Vectors::load;
  using Vectors::store;

  static void encode_floats(const float* x, int columns, std::byte* encoded) {
    memcpy(encoded, x, columns * sizeof(float));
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

  // Eight columns of a strip, widened to FP32, times every token.
  TANDEM_INLINE static void add_columns(const Floats (&weights)[8], float scale, const Tile& tile, int column,
                                        float* sums) {
    for (int token = 0; token < tile.tokens; ++token, sums += kTileRows) {
      const float* x = reinterpret_cast<const float*>(tile.inputs[token]) + column;
      Floats sum = weights[0] * x[0];
#pragma GCC unroll 8
      for (int i = 1; i < 8; ++i) sum += weights[i] * x[i];
      store(sums, load(sums) + sum * scale);
    }
  }

  TANDEM_INLINE static void add_block(Bf16Format /*format*/, const std::byte* panel, int block, int first_row,
                                      const Tile& tile, float* sums) {
    const std::byte* lines = panel + Bf16Format::block_offset(block) + 4 * first_row;
    for (int column = 0; column < kBlockColumns; column += 8, lines += 4 * kLineBytes) {
      Floats weights[8];
#pragma GCC unroll 4
      for (int line = 0; line < 4; ++line) {
        const auto pairs = load_as<Ints>(lines + line * kLineBytes);
        weights[2 * line] = reinterpret_cast<Floats>(pairs << 16);
        weights[2 * line + 1] = reinterpret_cast<Floats>(pairs & ~0xffff);
      }
      add_columns(weights, 1, tile, block * kBlockColumns + column, sums);
    }
  }

  // E4M3 goes through FP16, which divides it by 256. Shifting it straight into FP32 would make subnormals, which
  // are slow.
  TANDEM_INLINE static void add_block(Fp8Format /*format*/, const std::byte* panel, int block, int first_row,
                                      const Tile& tile, float* sums) {
    using Shorts = typename Isa::Shorts;
    constexpr auto kSignAndMagnitude = static_cast<int16_t>(0xbf80);
    const float scale = Fp8Format::raw_scale(panel, tile.columns, 0, block) * 256;
    const std::byte* lines = panel + Fp8Format::block_offset(block) + 4 * first_row;
    for (int column = 0; column < kBlockColumns; column += 8, lines += 2 * kLineBytes) {
      Floats weights[8];
#pragma GCC unroll 2
      for (int line = 0; line < 2; ++line) {
        const Shorts pairs = Isa::low_halves_first(load_as<Ints>(lines + line * kLineBytes));
        Isa::widen_fp16(((pairs << 8) >> 1) & kSignAndMagnitude, weights[4 * line], weights[4 * line + 2]);
        Isa::widen_fp16((pairs >> 1) & kSignAndMagnitude, weights[4 * line + 1], weights[4 * line + 3]);
      }
      add_columns(weights, scale, tile, block * kBlockColumns + column, sums);
    }
  }

  TANDEM_INLINE static void add_block(Mxfp4Format /*format*/, const std::byte* panel, int block, int first_row,
                                      const Tile& tile, float* sums) {
    const __m128i unsigned_values =
        _mm_add_epi8(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), _mm_set1_epi8(kFp4Offset));
    const std::byte* lines = panel + Mxfp4Format::block_offset(block) + 4 * first_row;
    Ints weights[8];
#pragma GCC unroll 4
    for (int line = 0; line < 4; ++line) {
      const auto words = load_as<Ints>(lines + line * kLineBytes);
      weights[2 * line] = Isa::look_up(unsigned_values, words & 0x0f0f0f0f);
      weights[2 * line + 1] = Isa::look_up(unsigned_values, (words >> 4) & 0x0f0f0f0f);
    }
    // Scale code 0, which is 2^-127, becomes zero.
    const auto exponents = load_as<Ints>(panel + Mxfp4Format::scale_line_offset(block) + 4 * first_row);
    const auto scales = reinterpret_cast<Floats>(((exponents >> (8 * (block % 4))) & 0xff) << 23);
    for (int token = 0; token < tile.tokens; ++token, sums += kTileRows) {
      const ByteBlock& x = reinterpret_cast<const ByteBlock*>(tile.inputs[token])[block];
      Ints sum = x.start + Ints{};
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) sum = Isa::add_products(sum, weights[i], load_as<int32_t>(x.codes + 4 * i) + Ints{});
      store(sums, load(sums) + Isa::finish_sums(sum) * (scales * x.scale));
    }
  }

  template <class F>
  static void multiply(const Tile& tile, TileSums& sums) {
    memset(&sums, 0, tile.tokens * sizeof sums.of[0]);
    for (int block = 0; block < tile.blocks; ++block) {
      const Prefetch<F> prefetch(tile, block);
      for (int index = 0; index < tile.panel_count; ++index) {
        const std::byte* panel = tile.panels[index];
        prefetch(panel);
        for (int row = 0; row < kPanelRows; row += kLanes) {
          add_block(F{}, panel, block, row, tile, &sums.of[0][index * kPanelRows + row]);
        }
      }
    }
  }

  template <class Vector, class Step>
  TANDEM_INLINE static double burst(int products_per_lane, Step step) {
    constexpr int kRounds = 1 << 18;
    constexpr int kChains = 12;
    Vector sums[kChains] = {};
    Vector operand{};
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        asm volatile("" : "+x"(operand));
        sum = step(sum, operand);
        asm volatile("" : "+x"(sum));
      }
    }
    return 2.0 * kRounds * kChains * kLanes * products_per_lane;
  }
  static double burst_floats() {
    return burst<Floats>(1, [](Floats sum, Floats x) { return sum + x * x; });
  }
  static double burst_bytes() {
    return burst<Ints>(4, [](Ints sum, Ints x) { return Isa::add_products(sum, x, x); });
  }

  static constexpr Kernels table(const char* name) {
    constexpr int kFloatBlock = kBlockColumns * sizeof(float);
    return {name,
            {{kFloatBlock, encode_floats, multiply<Bf16Format>, burst_floats},
             {kFloatBlock, encode_floats, multiply<Fp8Format>, burst_floats},
             {sizeof(ByteBlock), encode_bytes, multiply<Mxfp4Format>, burst_bytes}},
            Vectors::dot,
            Vectors::swiglu,
            Vectors::add_scaled,
            Vectors::score_keys,
            Vectors::mix_values,
            Vectors::exponentiate,
            Vectors::read_memory};
  }
};

}  // namespace tandem::cpu
