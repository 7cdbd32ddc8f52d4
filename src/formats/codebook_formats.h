#pragma once

// GGUF's IQ types, whose codes are looked up in ggml's codebooks. A comment gives the words of a span.
// An octet is two quads: the eight columns that one entry of most codebooks covers.

#ifdef __CUDACC__
#define GGML_COMMON_IMPL_CUDA
#else
#define GGML_COMMON_IMPL_CPP
#endif
#include <ggml-common.h>

#include "formats/block_formats.h"

namespace tandem {

// kvalues_iq4nl, plus 128.
template <class Geometry>
struct UnevenNibbleFormat : Geometry {
  static constexpr int kZero = 128;
  static constexpr int kReach = 127;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return Row::look_up({0x766a5d4f3f2d1801, 0xf1d9c5b5a6998d81}, nibble_quad(row, 2 + 4 * row.block, half, i));
  }
};

struct Iq4NlFormat : WithF16Scale<UnevenNibbleFormat<Packed<32, 2, 16>>> {
  static constexpr const char* kName = "IQ4_NL";
};

// The FP16 factor and the scales' top bits (1), their nibbles (1), codes (32).
struct Iq4XsFormat : UnevenNibbleFormat<Packed<256, 0, 136>> {
  static constexpr const char* kName = "IQ4_XS";
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    const auto bits = field<4>(row, 1, row.block) | field<2>(row, 0, 8 + row.block) << 4;
    return f16_field(row, 0, 0) * Row::from_signed(bits - 32);
  }
};

// Magnitudes from a codebook, with a sign bit each, under odd multiples of the FP16 factor in word 0.
template <int Bytes>
struct SignedCodebookFormat : Packed<256, 2, Bytes - 2> {
  static constexpr int kZero = 64;
  static constexpr int kReach = 62;

 protected:
  template <class Row, class Word>
  TANDEM_INLINE static Word with_signs(Word magnitudes, Word four_signs) {
    const Word negative = Row::spread_bits(four_signs);
    return ((magnitudes + 64 * kLowBits) ^ ((negative << 7) - negative)) + negative;
  }

  // Seven signs are stored, and the eighth makes their number even.
  template <class Word>
  TANDEM_INLINE static Word signs_of_quad(Word seven_signs, int i) {
    seven_signs &= 127;
    Word parity = seven_signs ^ (seven_signs >> 4);
    parity ^= parity >> 2;
    parity ^= parity >> 1;
    return (seven_signs | parity << 7) >> (4 * (i % 2));
  }

  template <class Row, class Word>
  TANDEM_INLINE static auto odd_multiple(const Row& row, Word index) {
    return f16_field(row, 0, 0) * Row::from_signed(2 * index + 1);
  }
};

// For each block: four indices (1), then four times seven signs and the scale (1).
struct Iq2XxsFormat : SignedCodebookFormat<66> {
  static constexpr const char* kName = "IQ2_XXS";
  static constexpr float kStep = 0.125F;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const int octet = 2 * half + i / 2;
    return with_signs<Row>(Row::gather(iq2xxs_grid, 2 * field<8>(row, 1 + 2 * row.block, octet) + i % 2),
                           signs_of_quad(row[2 + 2 * row.block] >> (7 * octet), i));
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return odd_multiple(row, row[2 + 2 * row.block] >> 28);
  }
};

// A 9-bit index and seven signs for each octet (16), scales (2).
struct Iq2XsFormat : SignedCodebookFormat<74> {
  static constexpr const char* kName = "IQ2_XS";
  static constexpr float kStep = 0.125F;
  static constexpr int kGroups = 2;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const auto entry = field<16>(row, 1 + 2 * row.block + half, i / 2);
    return with_signs<Row>(Row::gather(iq2xs_grid, 2 * (entry & 511) + i % 2), signs_of_quad(entry >> 9, i));
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    return odd_multiple(row, field<4>(row, 17, 2 * row.block + half));
  }
};

// The indices' low bytes (8), signs (8), the indices' top bits (2), scales (2).
struct Iq2SFormat : SignedCodebookFormat<82> {
  static constexpr const char* kName = "IQ2_S";
  static constexpr float kStep = 0.125F;
  static constexpr int kGroups = 2;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const int octet = 2 * half + i / 2;
    const auto index = field<8>(row, 1 + row.block, octet) | field<2>(row, 17, 4 * row.block + octet) << 8;
    return with_signs<Row>(Row::gather(iq2s_grid, 2 * index + i % 2), row[9 + row.block] >> (16 * half + 4 * i));
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    return odd_multiple(row, field<4>(row, 19, 2 * row.block + half));
  }
};

// An index for each quad (16), then for each block four times seven signs and the scale (8).
struct Iq3XxsFormat : SignedCodebookFormat<98> {
  static constexpr const char* kName = "IQ3_XXS";
  static constexpr float kStep = 0.25F;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return with_signs<Row>(Row::gather(iq3xxs_grid, field<8>(row, 1 + 2 * row.block + half, i)),
                           signs_of_quad(row[17 + row.block] >> (7 * (2 * half + i / 2)), i));
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return odd_multiple(row, row[17 + row.block] >> 28);
  }
};

// The indices' low bytes (16) and top bits (2), signs (8), scales (1).
struct Iq3SFormat : SignedCodebookFormat<110> {
  static constexpr const char* kName = "IQ3_S";
  static constexpr int kReach = 15;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const auto index = field<8>(row, 1 + 2 * row.block + half, i) | field<1>(row, 17, 8 * row.block + 4 * half + i)
                                                                        << 8;
    return with_signs<Row>(Row::gather(iq3s_grid, index), row[19 + row.block] >> (16 * half + 4 * i));
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return odd_multiple(row, field<4>(row, 27, row.block));
  }
};

// Entries of -1, 0 and 1, moved an eighth up or down.
template <int LeadBytes, int BodyBytes>
struct TernaryFormat : Packed<256, LeadBytes, BodyBytes> {
  static constexpr int kZero = 9;
  static constexpr int kReach = 9;
  static constexpr float kStep = 0.125F;

 protected:
  template <class Row, class Word>
  TANDEM_INLINE static Word ternary_quad(Word index, Word moved_down, int i) {
#ifdef __CUDACC__
    const Word plus_one = (Row::gather(iq1s_grid_gpu, index) >> (4 * (i % 2))) & kLowNibbles;
#else
    const Word plus_one = ((Row::gather(iq1s_grid, 2 * index + i % 2) & 3 * kLowBits) + kLowBits) & 3 * kLowBits;
#endif
    return (plus_one << 3) + ((moved_down - 1) & 2 * kLowBits);
  }
};

// The FP16 factor (1), the indices' low bytes (8), then 16 bits for each block: their top bits, scale and direction.
struct Iq1SFormat : TernaryFormat<2, 48> {
  static constexpr const char* kName = "IQ1_S";
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const int octet = 2 * half + i / 2;
    const auto rest = field<16>(row, 9, row.block);
    return ternary_quad<Row>(field<8>(row, 1 + row.block, octet) | ((rest >> (3 * octet)) & 7) << 8, rest >> 15, i);
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return f16_field(row, 0, 0) * Row::from_signed(((field<16>(row, 9, row.block) >> 11) & 14) + 1);
  }
};

// The indices' low bytes (8), their top bits and directions (4), then 16 bits for each two blocks: four scales, and a
// nibble of the FP16 factor.
struct Iq1MFormat : TernaryFormat<0, 56> {
  static constexpr const char* kName = "IQ1_M";
  static constexpr int kGroups = 2;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const int octet = 2 * half + i / 2;
    const auto rest = field<4>(row, 8, 4 * row.block + octet);
    return ternary_quad<Row>(field<8>(row, row.block, octet) | (rest & 7) << 8, rest >> 3, i);
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    const auto factor =
        field<4>(row, 12, 3) | field<4>(row, 12, 7) << 4 | field<4>(row, 13, 3) << 8 | field<4>(row, 13, 7) << 12;
    const auto index = (field<16>(row, 12, row.block / 2) >> (6 * (row.block % 2) + 3 * half)) & 7;
    return Row::from_f16(factor) * Row::from_signed(2 * index + 1);
  }
};

}  // namespace tandem
