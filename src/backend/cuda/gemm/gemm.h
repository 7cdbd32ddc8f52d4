#pragma once

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// Tokens in a tile of each kernel. The first two are bound by reading weights, the wide one by arithmetic.
inline constexpr int kPairTile = 2;
inline constexpr int kNarrowTile = 8;
inline constexpr int kWideTile = 64;

// Rows [first, first + count) of the output belong to one expert. Unused tiles have no rows.
struct ExpertTile {
  const ExpertSlice* slices;
  int first;
  int count;
};

enum Projection : uint8_t { kGate, kUp, kDown };

// Makes a product a grouped GEMM, in which each tile of tokens uses its own expert's weights. The pointers are into the
// scratch memory, where group_kernel has filled them.
struct ExpertProduct {
  const ExpertTile* tiles = nullptr;  // null for a dense product
  int tile_count = 0;
  int tile_tokens = 0;
  const int* input_rows = nullptr;  // the row of x for each row of the output; optional
  int slice = 0;
  int slices = 1;  // consecutive ones of one shape. Each has as many rows of the output, and of x without `input_rows`.
  Projection first = kGate;
  int projections = 1;  // consecutive ones of one shape and format, side by side in the output
};

void multiply_experts(Queue queue, const ExpertProduct& experts, const Matrix& shape, Rows x, Rows out);

}  // namespace tandem::cuda
