#pragma once

// Weights and activations as AMX and AVX512-BF16 multiply them. A block of a panel, widened to BF16, is 16 lines, each
// a pair of columns for 16 rows. Which columns pair up is whatever is cheapest to decode, and activations are put in
// the same order. A format whose scaled weights BF16 cannot hold has no widen().

#include <bit>

#include "backend/cpu/avx512_intrinsics.h"
#include "formats/catalog.h"

namespace tandem::cpu {

inline constexpr int kBlockPairs = kBlockColumns / 2;

struct alignas(64) Bf16Block {
  __m512i lines[kBlockPairs];
};

// A word's codes pair up as (i, i + half of them).
template <int CodesPerWord>
void encode_pairs(const float* x, int columns, std::byte* encoded) {
  struct Order {
    uint16_t columns[kBlockColumns];
  };
  static constexpr Order kOrder = [] {
    Order order{};
    for (int i = 0; i < kBlockColumns; ++i) {
      const int word = i / CodesPerWord;
      const int code = i % CodesPerWord / 2 + i % 2 * CodesPerWord / 2;
      order.columns[i] = CodesPerWord == 8 ? 4 * word + code / 2 + code % 2 * 16 : word * CodesPerWord + code;
    }
    return order;
  }();
  for (int i = 0; i < columns; i += kBlockColumns) {
    const auto rounded =
        reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(_mm512_loadu_ps(x + i + 16), _mm512_loadu_ps(x + i)));
    _mm512_storeu_si512(encoded + i * sizeof(Bf16), _mm512_permutexvar_epi16(_mm512_loadu_si512(&kOrder), rounded));
  }
}

constexpr uint16_t bf16_bits(float exact) { return std::bit_cast<uint32_t>(exact) >> 16; }

TANDEM_INLINE __m512i line_of(const std::byte* span, int word) { return _mm512_loadu_si512(span + word * kLineBytes); }

// Each widen() returns the lines of a block, which may be in `room`. Trailing scales are left out.

TANDEM_INLINE const void* widen(Bf16Format /*format*/, const std::byte* span, int /*block*/, Bf16Block& /*room*/) {
  return span;
}

// The two bytes of the BF16 of each of 128 magnitudes.
struct MagnitudeTable {
  alignas(64) uint8_t low[128]{};
  alignas(64) uint8_t high[128]{};

  template <class Value>
  constexpr explicit MagnitudeTable(Value value_of) {
    for (int code = 0; code < 128; ++code) {
      low[code] = bf16_bits(value_of(code)) & 0xff;
      high[code] = bf16_bits(value_of(code)) >> 8;
    }
  }

  // Writes two lines. `more_bits` go into the high bytes.
  TANDEM_INLINE void widen(__m512i magnitudes, __m512i more_bits, __m512i* lines) const {
    constexpr __mmask64 kHighBytes = 0xaaaaaaaaaaaaaaaa;
    const auto look_up = [&](const uint8_t* table) {
      return _mm512_permutex2var_epi8(_mm512_load_si512(table), magnitudes, _mm512_load_si512(table + 64));
    };
    const __m512i low_bytes = look_up(low);
    const __m512i high_bytes = look_up(high) | more_bits;
    lines[0] = _mm512_mask_blend_epi8(kHighBytes, low_bytes, _mm512_slli_epi16(high_bytes, 8));
    lines[1] = _mm512_mask_blend_epi8(kHighBytes, _mm512_srli_epi16(low_bytes, 8), high_bytes);
  }
};

TANDEM_INLINE const void* widen(E4m3Codes /*format*/, const std::byte* span, int /*block*/, Bf16Block& room) {
  static constexpr MagnitudeTable kTable([](int code) {
    return code < 8 ? static_cast<float>(code) * 0x1p-9F : std::bit_cast<float>((code + (120 << 3)) << 20);
  });
#pragma GCC unroll 8
  for (int line = 0; line < 8; ++line) {
    const __m512i codes = line_of(span, line);
    kTable.widen(codes, codes & _mm512_set1_epi8(-128), &room.lines[2 * line]);
  }
  return &room;
}

// What adding to a pair of BF16 multiplies it by each row's E8M0 scale. Scales are held to `margin` within their range.
TANDEM_INLINE __m512i exponent_steps(const std::byte* span, int block, int margin) {
  __m512i scales = _mm512_srli_epi32(line_of(span, 0), 8 * block) & _mm512_set1_epi32(0xff);
  scales = _mm512_min_epi32(_mm512_max_epi32(scales, _mm512_set1_epi32(margin)), _mm512_set1_epi32(254 - margin));
  return _mm512_sub_epi16(_mm512_slli_epi32(scales, 7) | _mm512_slli_epi32(scales, 23), _mm512_set1_epi16(127 << 7));
}

TANDEM_INLINE const void* widen(Mxfp8Format /*format*/, const std::byte* span, int block, Bf16Block& room) {
  widen(E4m3Codes{}, span + Mxfp8Format::codes_offset(block), block, room);
  const __m512i exponents = exponent_steps(span, block, 10);
#pragma GCC unroll 16
  for (__m512i& line : room.lines)
    line = _mm512_mask_add_epi16(line, _mm512_test_epi16_mask(line, _mm512_set1_epi16(0x7fff)), line, exponents);
  return &room;
}

TANDEM_INLINE const void* widen(Int8RowsFormat /*format*/, const std::byte* span, int /*block*/, Bf16Block& room) {
  static constexpr MagnitudeTable kTable([](int code) { return static_cast<float>(code); });
#pragma GCC unroll 8
  for (int line = 0; line < 8; ++line) {
    const __m512i codes = line_of(span, line);
    const __m512i magnitudes = _mm512_abs_epi8(codes);
    // That of -128 is looked up as zero.
    const __m512i more_bits = _mm512_mask_mov_epi8(codes & _mm512_set1_epi8(-128), _mm512_movepi8_mask(magnitudes),
                                                   _mm512_set1_epi8(static_cast<char>(bf16_bits(-128) >> 8)));
    kTable.widen(magnitudes, more_bits, &room.lines[2 * line]);
  }
  return &room;
}

struct NibbleTable {
  alignas(64) uint16_t entries[32]{};

  template <class Entry>
  constexpr explicit NibbleTable(Entry entry_of) {
    for (int code = 0; code < 32; ++code) entries[code] = entry_of(code % 16);
  }

  // Line i of the block is finish(entries, codes, the half of the block that they are in).
  template <class Finish>
  TANDEM_INLINE const void* widen(const std::byte* words, Bf16Block& room, Finish finish) const {
#pragma GCC unroll 16
    for (int pair = 0; pair < kBlockPairs; ++pair) {
      const __m512i line = line_of(words, pair / 4);
      const __m512i codes = pair % 4 == 0 ? line : _mm512_srli_epi16(line, 4 * (pair % 4));
      room.lines[pair] = finish(_mm512_permutexvar_epi16(codes, _mm512_load_si512(entries)), codes, pair % 2);
    }
    return &room;
  }
};

constexpr uint16_t e2m1_bits(int code) {
  constexpr float kMagnitudes[8] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return bf16_bits(code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8]);
}

TANDEM_INLINE const void* widen(Int4RowsFormat /*format*/, const std::byte* span, int /*block*/, Bf16Block& room) {
  static constexpr NibbleTable kTable([](int code) { return bf16_bits(static_cast<float>(code - 8)); });
  return kTable.widen(span, room, [](__m512i values, __m512i /*codes*/, int /*half*/) { return values; });
}

TANDEM_INLINE const void* widen(Mxfp4Format /*format*/, const std::byte* span, int block, Bf16Block& room) {
  static constexpr NibbleTable kTable(e2m1_bits);
  const __m512i exponents = exponent_steps(span, block, 2);
  return kTable.widen(span + (1 + 4 * block) * kLineBytes, room, [&](__m512i values, __m512i codes, int /*half*/) {
    return _mm512_mask_add_epi16(values, _mm512_test_epi16_mask(codes, _mm512_set1_epi16(7)), values, exponents);
  });
}

// A weight is its E4M3 scale or 1.5 times that, both exact in BF16, with a sign and a power of two. An entry holds
// those two, and in its lowest bit which of the others it is added to.
TANDEM_INLINE const void* widen(Nvfp4Format /*format*/, const std::byte* span, int block, Bf16Block& room) {
  static constexpr NibbleTable kTable(
      [](int code) { return (e2m1_bits(code) & 0xff80) - bf16_bits(1) + (e2m1_bits(code) >> 6 & 1); });
  const auto in_both_halves = [](__m512 value) {
    return _mm512_castps_si512(value) | _mm512_srli_epi32(_mm512_castps_si512(value), 16);
  };
  __m512i bases[2][2];
  __mmask32 scale_is_not_zero[2];
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const __m512i code =
        _mm512_srli_epi32(line_of(span, block / 2), 16 * (block % 2) + 8 * half) & _mm512_set1_epi32(255);
    const __m512i as_f16 = _mm512_slli_epi32(_mm512_add_epi32(code, code & _mm512_set1_epi32(128)), 7);
    const __m512 scale = _mm512_cvtph_ps(_mm512_cvtepi32_epi16(as_f16));
    bases[half][0] = in_both_halves(scale * 256);
    bases[half][1] = _mm512_sub_epi16(in_both_halves(scale * 384), _mm512_set1_epi16(1));
    scale_is_not_zero[half] = _mm512_test_epi16_mask(bases[half][0], _mm512_set1_epi16(0x7fff));
  }
  return kTable.widen(span + (2 + 4 * block) * kLineBytes, room, [&](__m512i entries, __m512i codes, int half) {
    const __m512i base =
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(entries, _mm512_set1_epi16(1)), bases[half][0], bases[half][1]);
    return _mm512_maskz_add_epi16(_mm512_mask_test_epi16_mask(scale_is_not_zero[half], codes, _mm512_set1_epi16(7)),
                                  base, entries);
  });
}

template <class F>
TANDEM_INLINE const void* widen_block(const std::byte* panel, int block, Bf16Block& room) {
  return widen(F{}, panel + F::span_offset(block), block % F::kSpanBlocks, room);
}

template <class F>
constexpr auto kEncodePairsFor = encode_pairs<4 * kBlockColumns / F::kGeometry.body_bytes>;

}  // namespace tandem::cpu
