#pragma once

#include <vector>

#include "backend/cpu/context.h"
#include "backend/ops/linear.h"

namespace tandem::cpu {

// Activations, [rows, columns], converted to what one format's kernel multiplies: FP32, BF16 or blocks of 8-bit
// integers. They are converted once and then read by every worker. It owns that memory, and keeps it from use to use.
class EncodedRows {
 public:
  void reset(const FormatKernels& kernels, int rows, int columns);
  // A last half block is filled with zeros.
  void encode(int row, int first_column, const float* x, int columns);
  [[nodiscard]] std::byte* at(int row, int column = 0) {
    return bytes_.data() + row * stride_ + static_cast<size_t>(column / kBlockColumns) * kernels_->encoded_block_bytes;
  }

 private:
  const FormatKernels* kernels_ = nullptr;
  size_t stride_ = 0;
  std::vector<std::byte> bytes_;
};

// Appends up to `count` panels to the tile; fewer at the end of the matrix.
void add_panels(Tile& tile, const Matrix& matrix, int first, int count);

void linear(const Context& context, EncodedRows& scratch, const Matrix& matrix, const LinearInput& input, Rows out);

}  // namespace tandem::cpu
