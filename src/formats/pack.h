#pragma once

#include <cstddef>

#include "formats/panels.h"

namespace tandem {

inline constexpr int kFp8ScaleSpan = 128;  // rows and columns under one published FP8 scale

// Rows as a checkpoint stores them. For FP8 they start at a multiple of kFp8ScaleSpan.
struct PublishedRows {
  Format format = Format::kBf16;
  int rows = 0;
  int columns = 0;
  const std::byte* codes = nullptr;   // row-major
  const std::byte* scales = nullptr;  // FP8: [rows / 128, columns / 128], rounded up. MXFP4: [rows, columns / 32].
  bool float_scales = false;          // F32 rather than E8M0; FP8 only
};

size_t published_row_bytes(Format format, int columns);

// Writes the panels of `target`: all rows of `source`, from `first_column`, a multiple of 128. No value changes.
void pack(const PublishedRows& source, int first_column, const Matrix& target, std::byte* destination);

// Whether a code or a scale is NaN or infinite. The kernels decode no such codes.
bool has_non_finite(const PublishedRows& source);

}  // namespace tandem
