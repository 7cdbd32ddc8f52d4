#pragma once

// The one layout of weights that CPU and GPU kernels both read.
//
// A matrix is a run of panels of 16 rows, the last padded with zeros. A panel is a run of 64-byte lines, and line i
// holds the i-th 4-byte word of each of its rows. One line is thus one AVX-512 register with a row in each lane.
//
// Kernels take a block of 32 columns at a time. A span is the fewest blocks whose codes and scales fill whole words:
// first the scales that lead its blocks, then the rest. FP32 scales, where a format has any, trail the last span.
//
// In every format the end of a panel, from any multiple of cut_columns() on, is a panel of those columns alone.

#include <cstddef>
#include <cstdint>

#include "formats/numbers.h"

namespace tandem {

inline constexpr int kPanelRows = 16;
inline constexpr int kBlockColumns = 32;
inline constexpr int kLineBytes = 64;
inline constexpr int kColumnMultiple = 16;  // of a matrix's width; a last half block is padded
inline constexpr int kFp8ScaleSpan = 128;   // rows and columns under one scale of Format::kFp8

// In the order of their types in catalog.h.
enum class Format : uint8_t {
  kBf16,
  kF16,
  kF32,
  kFp8,
  kFp8Rows,
  kMxfp8,
  kMxfp4,
  kNvfp4,
  kInt4,
  kInt4Rows,
  kInt8Rows,
  kQ40,
  kQ41,
  kQ50,
  kQ51,
  kQ80,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq1S,
  kIq1M,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
  kIq4Nl,
  kIq4Xs,
};
inline constexpr int kFormatCount = static_cast<int>(Format::kIq4Xs) + 1;

// The FP32 scales after a panel's spans. The last columns' come first, so that they are found alike in any tail.
enum class Trailer : uint8_t {
  kNone,
  kPanelScales,  // one for each kFp8ScaleSpan columns, shared by the panel's rows
  kRowScales,    // a line for each 2^Matrix::scale_shift blocks
};

inline constexpr uint8_t kWholeRowShift = 24;

// How a row's bytes divide. A unit is what the publisher calls a block.
struct Geometry {
  int unit_columns;  // 32 or 256
  int lead_bytes;    // of a unit
  int body_bytes;
  Trailer trailer = Trailer::kNone;

  [[nodiscard]] constexpr int span_units() const { return unit_columns == kBlockColumns && lead_bytes > 0 ? 4 : 1; }
  [[nodiscard]] constexpr int span_blocks() const { return span_units() * unit_columns / kBlockColumns; }
  [[nodiscard]] constexpr int lead_words() const { return ceil_div(span_units() * lead_bytes, 4); }
  [[nodiscard]] constexpr int span_words() const { return lead_words() + ceil_div(span_units() * body_bytes, 4); }
};

const char* name_of(Format format);
Geometry geometry_of(Format format);
int cut_columns(Format format);
// A matrix can be packed from any multiple of this many of its columns on.
int group_columns(Format format);

// Packed weights, in host or GPU memory. Does not own them.
struct Matrix {
  const std::byte* data = nullptr;
  int rows = 0;
  int columns = 0;
  uint32_t panel_bytes = 0;
  Format format = Format::kBf16;
  uint8_t scale_shift = kWholeRowShift;

  static Matrix shaped(Format format, int rows, int columns, uint8_t scale_shift = kWholeRowShift);

  // The shape of the end of each panel, from column `first` on.
  [[nodiscard]] Matrix tail_shape(int first) const;
  // Whether one kernel call can read the panels of both.
  [[nodiscard]] bool has_panels_like(const Matrix& other) const {
    return format == other.format && columns == other.columns && scale_shift == other.scale_shift;
  }

  [[nodiscard]] TANDEM_INLINE int blocks() const { return ceil_div(columns, kBlockColumns); }
  [[nodiscard]] TANDEM_INLINE int panels() const { return ceil_div(rows, kPanelRows); }
  [[nodiscard]] TANDEM_INLINE size_t bytes() const { return static_cast<size_t>(panels()) * panel_bytes; }
  [[nodiscard]] TANDEM_INLINE const std::byte* panel(int index) const {
    return data + static_cast<size_t>(index) * panel_bytes;
  }
};

}  // namespace tandem
