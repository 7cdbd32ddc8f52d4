#pragma once

// GGUF's types whose codes are plain integers. Each keeps the published order of its bytes, apart from leading scales.
// A comment gives the words of a span.

#include "formats/plain_formats.h"

namespace tandem {

// `Codes` under an FP16 scale for each block.
template <class Codes>
struct WithF16Scale : Codes {
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return f16_field(row, 0, row.block);
  }
};

// Unsigned `Codes` under an FP16 scale and offset for each block.
template <class Codes>
struct WithF16Offset : Codes {
  static constexpr int kZero = 0;
  static constexpr int kReach = 2 * Codes::kReach - 1;
  static constexpr bool kHasOffset = true;
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return f16_field(row, row.block, 0);
  }
  template <class Row>
  TANDEM_INLINE static auto offset(const Row& row, int /*half*/) {
    return f16_field(row, row.block, 1);
  }
};

// For each block: fifth bits (1), nibbles (4).
template <int LeadBytes>
struct FiveBitFormat : Packed<32, LeadBytes, 20> {
  static constexpr int kZero = 16;
  static constexpr int kReach = 16;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const unsigned first = LeadBytes + 5 * row.block;
    return nibble_quad(row, first + 1, half, i) | Row::spread_bits(row[first] >> (16 * half + 4 * i)) << 4;
  }
};

struct Q40Format : WithF16Scale<NibbleFormat<2>> {
  static constexpr const char* kName = "Q4_0";
};
struct Q41Format : WithF16Offset<NibbleFormat<4>> {
  static constexpr const char* kName = "Q4_1";
};
struct Q50Format : WithF16Scale<FiveBitFormat<2>> {
  static constexpr const char* kName = "Q5_0";
};
struct Q51Format : WithF16Offset<FiveBitFormat<4>> {
  static constexpr const char* kName = "Q5_1";
};
struct Q80Format : WithF16Scale<ByteFormat<2>> {
  static constexpr const char* kName = "Q8_0";
};

// In the K types, eight words hold a `Bits`-bit field of each code of 8 / Bits blocks.
template <unsigned Bits, class Row>
TANDEM_INLINE auto plane_quad(const Row& row, unsigned first, int half, int i) {
  constexpr unsigned kBlocks = 8 / Bits;
  return (row[first + 8 * (row.block / kBlocks) + 4 * half + i] >> (Bits * (row.block % kBlocks))) &
         (((1U << Bits) - 1) * kLowBits);
}

// Scales and minima (4), codes (16), their two FP16 factors (1).
struct Q2KFormat : Packed<256, 0, 84> {
  static constexpr const char* kName = "Q2_K";
  static constexpr int kReach = 3;
  static constexpr int kGroups = 2;
  static constexpr bool kHasOffset = true;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return plane_quad<2>(row, 4, half, i);
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    return f16_field(row, 20, 0) * Row::from_signed(field<4>(row, 0, 4 * row.block + 2 * half));
  }
  template <class Row>
  TANDEM_INLINE static auto offset(const Row& row, int half) {
    return f16_field(row, 20, 1) * Row::from_signed(0 - field<4>(row, 0, 4 * row.block + 2 * half + 1));
  }
};

// Third bits (8), low bits (16), the scales' nibbles (2) and top bits (1), the FP16 factor (1).
struct Q3KFormat : Packed<256, 0, 110> {
  static constexpr const char* kName = "Q3_K";
  static constexpr int kZero = 4;
  static constexpr int kReach = 4;
  static constexpr int kGroups = 2;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return plane_quad<2>(row, 8, half, i) | plane_quad<1>(row, 0, half, i) << 2;
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    const unsigned group = 2 * row.block + half;
    const auto low = field<4>(row, 24, 2 * (group % 8) + group / 8);
    const auto high = field<2>(row, 26, 4 * (group % 4) + group / 4);
    return f16_field(row, 27, 0) * Row::from_signed((low | high << 4) - 32);
  }
};

// Two FP16 factors (1), then 6-bit scales and minima (3).
template <int Bytes>
struct SixBitScalesFormat : Packed<256, 0, Bytes> {
  static constexpr bool kHasOffset = true;
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    return f16_field(row, 0, 0) * Row::from_signed(six_bits(row, 0));
  }
  template <class Row>
  TANDEM_INLINE static auto offset(const Row& row, int /*half*/) {
    return f16_field(row, 0, 1) * Row::from_signed(0 - six_bits(row, 1));
  }

 private:
  // The first four blocks have six bits of a byte each. The others have the two bits left, and a nibble of word 3.
  template <class Row>
  TANDEM_INLINE static auto six_bits(const Row& row, int which) {
    const auto own = row[1 + which];
    const auto four = row.block < 4 ? own : ((row[3] >> (4 * which)) & kLowNibbles) | ((own >> 2) & 0x30303030);
    return (four >> (8 * (row.block % 4))) & 63;
  }
};

// Scales (4), nibbles (32).
struct Q4KFormat : SixBitScalesFormat<144> {
  static constexpr const char* kName = "Q4_K";
  static constexpr int kReach = 15;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return plane_quad<4>(row, 4, half, i);
  }
};

// Scales (4), fifth bits (8), nibbles (32).
struct Q5KFormat : SixBitScalesFormat<176> {
  static constexpr const char* kName = "Q5_K";
  static constexpr int kReach = 31;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    return plane_quad<4>(row, 12, half, i) | plane_quad<1>(row, 4, half, i) << 4;
  }
};

// Nibbles (32), top bits (16), signed 8-bit scales (4), the FP16 factor (1).
struct Q6KFormat : Packed<256, 0, 210> {
  static constexpr const char* kName = "Q6_K";
  static constexpr int kZero = 32;
  static constexpr int kReach = 32;
  static constexpr int kGroups = 2;
  template <class Row>
  TANDEM_INLINE static auto quad(const Row& row, int half, int i) {
    const auto nibbles = row[16 * (row.block / 4) + 8 * (row.block % 2) + 4 * half + i] >> (4 * (row.block / 2 % 2));
    return (nibbles & kLowNibbles) | plane_quad<2>(row, 32, half, i) << 4;
  }
  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int half) {
    return f16_field(row, 52, 0) * Row::from_signed((field<8>(row, 48, 2 * row.block + half) ^ 128) - 128);
  }
};

}  // namespace tandem
