#pragma once

#include <random>
#include <vector>

#include "formats/pack.h"

namespace tandem::test {

using Floats = std::vector<float>;
using Bytes = std::vector<std::byte>;

// A matrix as a checkpoint would hold it. Its values come from the formats' definitions, or for GGUF's types from ggml.
struct TestMatrix {
  Format format;
  int rows;
  int columns;
  Bytes codes;
  Bytes leads;  // empty in GGUF's types
  Floats scales;
  int scale_columns = INT32_MAX;
  std::vector<double> values;

  // Multiplies its input's RMS by about 1.
  static TestMatrix random(Format format, int rows, int columns, std::mt19937& random);
  // Of an integer format: every byte of codes is the same.
  static TestMatrix filled(Format format, int rows, int columns, uint8_t codes);

  [[nodiscard]] PublishedRows published(int first_row, int row_count) const;
  [[nodiscard]] std::vector<double> times(const float* x, int first_row, int row_count) const;
};

std::vector<Format> all_formats();
bool has_integer_codes(Format format);
// The least width of the format that is `columns` or more.
int width_for(Format format, int columns);

float nearest_bf16(double value);

}  // namespace tandem::test
