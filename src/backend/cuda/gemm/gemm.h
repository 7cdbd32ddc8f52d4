#pragma once

// Dense and per-expert matrix products on tensor cores, straight from the packed layout.

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// The most tokens in a tile of each kernel. gemv() has the first three, and gemm() the last two.
inline constexpr int kPairTile = 2;
inline constexpr int kNarrowTile = 8;
inline constexpr int kShortTile = 32;
inline constexpr int kWideTile = 128;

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
  const ExpertTile* tiles = nullptr;
  int tile_count = 0;               // 0 for a dense product
  const int* input_rows = nullptr;  // the row of x for each row of the output; optional
  int slice = 0;
  int slices = 1;  // consecutive ones of one shape. Each has as many rows of the output, and of x without `input_rows`.
  Projection projection = kGate;
  // In place of tiles, for a single token: each of its picks is a tile, and a row of the output.
  const Pick* picks = nullptr;
  const ExpertSlice* table = nullptr;  // [experts, table_slices]
  int table_slices = 0;
};

// out = x * matrix^T, where x is [tokens, columns] and `out` is [tokens, rows].
struct Product {
  Matrix matrix;   // for experts, only its shape
  int group_rows;  // rows that read the same columns of x
  int tokens;      // of one slice
  int tile_tokens;
  ExpertProduct experts;

  [[nodiscard]] TANDEM_INLINE bool is_dense() const { return experts.tile_count == 0; }
  [[nodiscard]] int tiles() const { return is_dense() ? ceil_div(tokens, tile_tokens) : experts.tile_count; }
  // That cover the matrix, if each takes this many panels.
  [[nodiscard]] int blocks(int panels) const {
    return matrix.rows / group_rows * ceil_div(ceil_div(group_rows, kPanelRows), panels);
  }
};

// A product's input: BF16, padded with zeros to blocks of 32 columns, and reordered so that a lane gets its operand for
// a block in one 16-byte load.
struct RoundedRows {
  Bf16* data;
  int count;
  int stride;

  static RoundedRows take(Queue& queue, int count, int width) {
    const int stride = round_up(width, kBlockColumns);
    return {queue.take<Bf16>(static_cast<size_t>(count) * stride), count, stride};
  }
  // Columns stay together in fours.
  TANDEM_INLINE static int place_of(int column) {
    return (column & -32) + column % 16 / 4 * 8 + column / 16 % 2 * 4 + column % 4;
  }
  [[nodiscard]] TANDEM_INLINE Bf16* row(int index) const { return data + static_cast<size_t>(index) * stride; }
};

// Row i of `out` comes from row `rows[i]` of x, or without `rows` from row i.
void round_rows(const Queue& queue, const LinearInput& input, const int* rows, RoundedRows out);

// What a product makes of its sums.
struct GemmOutput {
  enum Kind : uint8_t {
    kFloat,
    kBf16,
    kSwiglu,  // of an expert's gate and up projections, which have panels alike; from gemm() as RoundedRows
  };

  Kind kind;
  void* data;
  int stride;
  float swiglu_limit = 0;

  static GemmOutput floats(Rows out) { return {kFloat, out.data, out.stride}; }
};

// For a few tokens, which are bound by reading the weights. They write floats. The first is for tiles of kPairTile, and
// itself rounds its input, which spares a kernel. That has no prologue but a norm.
void gemv(const Queue& queue, const Product& product, const LinearInput& input, const GemmOutput& out);
void gemv(const Queue& queue, const Product& product, RoundedRows x, const GemmOutput& out);

// For many tokens, which are bound by arithmetic. `tile_tokens` is at most kWideTile, and a dense product may lower it.
void gemm(const Queue& queue, Product product, RoundedRows x, const GemmOutput& out);

}  // namespace tandem::cuda
