#pragma once

// The one layout of weights that CPU and GPU kernels both read.
//
// A matrix is a run of panels of 16 rows, the last padded with zeros. A panel is a run of blocks of 32 columns, with
// its scales. A block is a run of 64-byte lines, and line i holds the i-th 4-byte word of each of the 16 rows, exactly
// as published. One line is thus one AVX-512 register with a row in each lane, and one `mma` thread's share of it is
// 8 adjacent bytes.
//
// In every format, the end of a panel, from any multiple of 128 columns on, is a panel of those columns alone.

#include <cstddef>
#include <cstdint>

#include "formats/numbers.h"

namespace tandem {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockColumns = 32;
inline constexpr int kLineBytes = 64;

enum class Format : uint8_t { kBf16, kFp8, kMxfp4 };
inline constexpr int kFormatCount = 3;

// Each format gives: kLines per block, the size of a panel, where a block starts in it, the scale of a row in a
// block (one load serves each run of four blocks, and is then decoded), and the unscaled value of the i-th code in a
// word.

struct Bf16Format {
  static constexpr const char* kName = "BF16";
  static constexpr int kLines = 16;

  TANDEM_INLINE static size_t block_offset(int block) { return static_cast<size_t>(block) * kLines * kLineBytes; }
  TANDEM_INLINE static size_t panel_bytes(int columns) { return block_offset(columns / kBlockColumns); }
  using RawScale = float;
  TANDEM_INLINE static float raw_scale(const std::byte* /*panel*/, int /*columns*/, int /*row*/, int /*block*/) {
    return 1;
  }
  TANDEM_INLINE static float scale(float raw, int /*block*/) { return raw; }
  TANDEM_INLINE static float code(uint32_t word, int index) {
    return to_float(static_cast<Bf16>(word >> (16 * index)));
  }
};

// E4M3 with an FP32 scale for each 128 columns of a panel. The scales follow the panel's codes, last first.
struct Fp8Format {
  static constexpr const char* kName = "FP8";
  static constexpr int kLines = 8;
  static constexpr int kBlocksPerScale = 4;

  TANDEM_INLINE static size_t block_offset(int block) { return static_cast<size_t>(block) * kLines * kLineBytes; }
  TANDEM_INLINE static size_t scale_offset(int columns, int block) {
    const int blocks = columns / kBlockColumns;
    return block_offset(blocks) + ((blocks - 1) / kBlocksPerScale - block / kBlocksPerScale) * sizeof(float);
  }
  TANDEM_INLINE static size_t panel_bytes(int columns) {
    return round_up<size_t>(scale_offset(columns, 0) + sizeof(float), kLineBytes);
  }
  using RawScale = float;
  TANDEM_INLINE static float raw_scale(const std::byte* panel, int columns, int /*row*/, int block) {
    return *reinterpret_cast<const float*>(panel + scale_offset(columns, block));
  }
  TANDEM_INLINE static float scale(float raw, int /*block*/) { return raw; }
  TANDEM_INLINE static float code(uint32_t word, int index) { return decode_e4m3((word >> (8 * index)) & 0xff); }
};

// E2M1 with an E8M0 scale for each block of each row. A line of scales (a word per row, a byte per block) comes
// before every four blocks.
struct Mxfp4Format {
  static constexpr const char* kName = "MXFP4";
  static constexpr int kLines = 4;

  TANDEM_INLINE static size_t scale_line_offset(int block) {
    return static_cast<size_t>(block / 4) * (4 * kLines + 1) * kLineBytes;
  }
  TANDEM_INLINE static size_t block_offset(int block) {
    return static_cast<size_t>(block * kLines + block / 4 + 1) * kLineBytes;
  }
  TANDEM_INLINE static size_t panel_bytes(int columns) {
    return block_offset(columns / kBlockColumns - 1) + size_t{kLines} * kLineBytes;
  }
  using RawScale = uint32_t;
  TANDEM_INLINE static uint32_t raw_scale(const std::byte* panel, int /*columns*/, int row, int block) {
    return reinterpret_cast<const uint32_t*>(panel + scale_line_offset(block))[row];
  }
  TANDEM_INLINE static float scale(uint32_t raw, int block) { return decode_e8m0((raw >> (8 * (block % 4))) & 0xff); }
  TANDEM_INLINE static float code(uint32_t word, int index) { return decode_e2m1((word >> (4 * index)) & 0xf); }
};

// The one switch from a tag to its type: calls visit(SomeFormat{}).
template <class Visitor>
decltype(auto) with_format(Format format, const Visitor& visit) {
  switch (format) {
    case Format::kFp8:
      return visit(Fp8Format{});
    case Format::kMxfp4:
      return visit(Mxfp4Format{});
    case Format::kBf16:
      break;
  }
  return visit(Bf16Format{});
}

inline const char* name_of(Format format) {
  return with_format(format, [](auto type) { return decltype(type)::kName; });
}

inline constexpr int kCutColumns = 128;  // no scale spans a cut at a multiple of this

// Packed weights, in host or GPU memory. Does not own them.
struct Matrix {
  const std::byte* data = nullptr;
  int rows = 0;
  int columns = 0;  // a multiple of kBlockColumns
  uint32_t panel_bytes = 0;
  Format format = Format::kBf16;

  static Matrix shaped(Format format, int rows, int columns) {
    const size_t bytes = with_format(format, [&](auto type) { return decltype(type)::panel_bytes(columns); });
    return {nullptr, rows, columns, static_cast<uint32_t>(bytes), format};
  }

  // The shape of the end of each panel, from column `first` on.
  [[nodiscard]] Matrix tail_shape(int first) const {
    const size_t skipped = with_format(format, [&](auto type) {
      using F = decltype(type);
      return F::block_offset(first / kBlockColumns) - F::block_offset(0);
    });
    return {nullptr, rows, columns - first, first < columns ? static_cast<uint32_t>(panel_bytes - skipped) : 0, format};
  }

  [[nodiscard]] TANDEM_INLINE int panels() const { return ceil_div(rows, kPanelRows); }
  [[nodiscard]] TANDEM_INLINE size_t bytes() const { return static_cast<size_t>(panels()) * panel_bytes; }
  [[nodiscard]] TANDEM_INLINE const std::byte* panel(int index) const {
    return data + static_cast<size_t>(index) * panel_bytes;
  }
};

// One weight of a panel, the slow way.
template <class F>
TANDEM_INLINE float weight_at(const std::byte* panel, int columns, int row, int column) {
  constexpr int kCodesPerWord = kBlockColumns / F::kLines;
  const int block = column / kBlockColumns;
  const int line = column % kBlockColumns / kCodesPerWord;
  const auto* words = reinterpret_cast<const uint32_t*>(panel + F::block_offset(block) + line * kLineBytes);
  return F::code(words[row], column % kCodesPerWord) * F::scale(F::raw_scale(panel, columns, row, block), block);
}

}  // namespace tandem
