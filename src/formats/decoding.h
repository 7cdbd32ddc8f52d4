#pragma once

// What formats are written against. A format decodes one block of a `Row`, whose words may be numbers, for one row of
// a panel, or vectors, for several. So one definition serves the reference, every instruction set and the GPU.
//
// A format of floats gives value(row, column). One of integers gives quad(row, half, i): four unsigned codes, a byte
// each, of the columns from 16 * half + 4 * i on. Either way a weight is
//
//   (value, or (code - kZero) * kStep) * scale(row, half) + offset(row, half)

#include "formats/packed_layout.h"

namespace tandem {

inline constexpr uint32_t kLowNibbles = 0x0f0f0f0f;
inline constexpr uint32_t kLowBits = 0x01010101;

// Sixteen bytes, in order of significance.
struct ByteTable {
  uint64_t low;
  uint64_t high;
};

// Moves each of the low four bits to the bottom of a byte of its own.
template <class Word>
TANDEM_INLINE Word spread_by_multiplying(Word bits) {
  return ((bits & 15) * 0x00204081) & kLowBits;
}

// The operations on one row's words. Vectors have the same ones.
struct ScalarLanes {
  using Word = uint32_t;
  using Real = float;

  TANDEM_INLINE static Word load(const std::byte* address) { return *reinterpret_cast<const Word*>(address); }
  TANDEM_INLINE static Real from_signed(Word word) { return static_cast<float>(static_cast<int32_t>(word)); }
  TANDEM_INLINE static Real from_bits(Word word) { return float_of(word); }
  TANDEM_INLINE static Real from_e8m0(Word code) { return decode_e8m0(code); }
  // Of the low 16 bits.
  TANDEM_INLINE static Real from_f16(Word word) { return decode_f16(word); }
  TANDEM_INLINE static Word gather(const void* table, Word index) {
    return load_word(static_cast<const std::byte*>(table) + size_t{4} * index);
  }
  TANDEM_INLINE static Word spread_bits(Word bits) { return spread_by_multiplying(bits); }
  // Each byte, which is below 16, becomes its entry.
  TANDEM_INLINE static Word look_up(ByteTable table, Word indices) {
    Word found = 0;
    for (int shift = 0; shift < 32; shift += 8) {
      const Word index = (indices >> shift) & 15;
      found |= (static_cast<Word>((index < 8 ? table.low : table.high) >> (8 * (index % 8))) & 0xff) << shift;
    }
    return found;
  }

 private:
  TANDEM_INLINE static Word load_word(const std::byte* address) {
#ifdef __CUDA_ARCH__
    return load(address);
#else
    return load_as<Word>(address);  // a table's own type is another
#endif
  }
};

// The defaults of a format, and where its parts lie.
template <int UnitColumns, int LeadBytes, int BodyBytes, Trailer Trailing = Trailer::kNone>
struct Packed {
  static constexpr Geometry kGeometry{UnitColumns, LeadBytes, BodyBytes, Trailing};
  static constexpr Trailer kTrailer = Trailing;
  static constexpr int kSpanBlocks = kGeometry.span_blocks();
  static constexpr int kLeadWords = kGeometry.lead_words();
  static constexpr int kSpanWords = kGeometry.span_words();
  static constexpr int kBlockWords = (kSpanWords - kLeadWords) / kSpanBlocks;  // where units are single blocks

  static constexpr bool kIsFloat = false;
  static constexpr int kZero = 0;
  static constexpr int kReach = 0;  // the largest distance of a code from kZero
  static constexpr float kStep = 1;
  static constexpr int kGroups = 1;  // 2 where a block's halves differ in scale
  static constexpr bool kHasOffset = false;

  TANDEM_INLINE static size_t span_offset(unsigned block) {
    return static_cast<size_t>(block / kSpanBlocks) * kSpanWords * kLineBytes;
  }
  TANDEM_INLINE static size_t codes_offset(unsigned block) {
    return span_offset(block) + size_t{kLineBytes} * (kLeadWords + block % kSpanBlocks * kBlockWords);
  }
  TANDEM_INLINE static size_t trailer_offset(unsigned blocks) { return span_offset(blocks + kSpanBlocks - 1); }
  TANDEM_INLINE static size_t trailing_scale_offset(const Matrix& shape, unsigned block) {
    constexpr unsigned kBlocksEach = kFp8ScaleSpan / kBlockColumns;
    const unsigned last = shape.blocks() - 1;
    return trailer_offset(last + 1) + (Trailing == Trailer::kPanelScales
                                           ? (last / kBlocksEach - block / kBlocksEach) * sizeof(float)
                                           : size_t{(last - block) >> shape.scale_shift} * kLineBytes);
  }

  template <class Row>
  TANDEM_INLINE static auto scale(const Row& row, int /*half*/) {
    if constexpr (Trailing == Trailer::kNone) {
      return typename Row::Real{} + 1;
    } else {
      return row.trailing_scale();
    }
  }
};

// One block of as many of a panel's rows as `Lanes` holds, from `row` on.
template <class F, class Lanes>
struct PanelRow : Lanes {
  const std::byte* span;
  const std::byte* trailing;
  unsigned block;  // within the span

  TANDEM_INLINE PanelRow(const Matrix& shape, const std::byte* panel, int row, unsigned block_in_panel)
      : span(panel + F::span_offset(block_in_panel) + 4 * row),
        trailing(panel + F::trailing_scale_offset(shape, block_in_panel) +
                 (F::kTrailer == Trailer::kRowScales ? 4 * row : 0)),
        block(block_in_panel % F::kSpanBlocks) {}

  TANDEM_INLINE auto operator[](unsigned word) const { return Lanes::load(span + size_t{word} * kLineBytes); }
  [[nodiscard]] TANDEM_INLINE auto trailing_scale() const {
    if constexpr (F::kTrailer == Trailer::kRowScales) {
      return Lanes::from_bits(Lanes::load(trailing));
    } else {
      return *reinterpret_cast<const float*>(trailing) - typename Lanes::Real{};
    }
  }
};

// Element `index` of an array of `Bits`-bit fields that starts at word `first`.
template <unsigned Bits, class Row>
TANDEM_INLINE auto field(const Row& row, unsigned first, unsigned index) {
  constexpr unsigned kPerWord = 32 / Bits;
  return (row[first + index / kPerWord] >> (Bits * (index % kPerWord))) & ((1U << Bits) - 1);
}

template <class Row>
TANDEM_INLINE auto f16_field(const Row& row, unsigned first, unsigned index) {
  return Row::from_f16(row[first + index / 2] >> (16 * (index % 2)));
}

// Of a block's four words, word i has quad i of the first half in its low nibbles, and of the second in its high ones.
template <class Row>
TANDEM_INLINE auto nibble_quad(const Row& row, unsigned first, int half, int i) {
  return (row[first + i] >> (4 * half)) & kLowNibbles;
}

// One weight of a panel, the slow way.
template <class F>
TANDEM_INLINE float weight_at(const Matrix& shape, const std::byte* panel, int row_in_panel, int column) {
  const PanelRow<F, ScalarLanes> row(shape, panel, row_in_panel, column / kBlockColumns);
  const int half = column / 16 % 2;
  if constexpr (F::kIsFloat) {
    return F::value(row, column % kBlockColumns) * F::scale(row, half);
  } else {
    const int code = static_cast<int>((F::quad(row, half, column / 4 % 4) >> (8 * (column % 4))) & 0xff);
    const float scaled = static_cast<float>(code - F::kZero) * F::kStep * F::scale(row, half);
    if constexpr (F::kHasOffset) return scaled + F::offset(row, half);
    return scaled;
  }
}

}  // namespace tandem
