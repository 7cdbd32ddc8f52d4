#pragma once

#include <cstddef>

#include "formats/packed_layout.h"

namespace tandem {

// FP32 scales, each over a rectangle of weights.
struct ScaleGrid {
  const float* values = nullptr;
  int across = 1;
  int rows_each = INT32_MAX;
  int columns_each = INT32_MAX;
  int first_row = 0;  // of the rows that go with it, counted from the top of the grid

  [[nodiscard]] float at(int row, int column) const {
    return values[static_cast<size_t>((first_row + row) / rows_each) * across + column / columns_each];
  }
};

// Rows as a checkpoint stores them.
struct PublishedRows {
  Format format = Format::kBf16;
  int rows = 0;
  int columns = 0;
  const std::byte* codes = nullptr;  // row after row
  // The scales that lead the format's units, row after row. Null if each is in `codes`, before its unit, as in GGUF.
  const std::byte* leads = nullptr;
  // Whether a byte holds columns 2i and 2i + 1 of a block, rather than i and i + 16.
  bool adjacent_nibbles = false;
  ScaleGrid trailing;  // if the format has a trailer

  [[nodiscard]] size_t code_row_bytes() const;
  [[nodiscard]] size_t lead_row_bytes() const;  // if they are apart
};

// The largest that lets columns [first, end) be packed, where a scale covers `columns_each` of them.
uint8_t choose_scale_shift(int columns_each, int first, int end);

// Writes the panels of `target`: all rows of `source`, from `first_column`, a multiple of group_columns(). No value
// changes.
void pack(const PublishedRows& source, int first_column, const Matrix& target, std::byte* destination);

// Whether a code or a scale is NaN or infinite. The kernels decode no such codes.
bool has_non_finite(const PublishedRows& source);

// The weights of one row of a matrix in host memory.
void unpack_row(const Matrix& matrix, int row, float* weights);

}  // namespace tandem
