#include "backend/cpu/gemm.h"

#include <algorithm>

namespace tandem::cpu {
namespace {

void encode_input(const Context& context, const LinearInput& input, int row, EncodedRows& encoded) {
  const int width = input.x.width;
  const float* x = input.x.row(row);
  if (input.prologue == Prologue::kNone) return encoded.encode(row, 0, x, width);
  const float* operands = input.operand_row(row);
  const float factor = input.prologue == Prologue::kRmsNorm ? context.inverse_rms(x, width, input.constant) : 1;
  constexpr int kRun = 1024;
  float run[kRun];
  for (int first = 0; first < width; first += kRun) {
    const int count = std::min(kRun, width - first);
    if (input.prologue == Prologue::kSwiglu) {
      context.kernels.swiglu(operands + first, x + first, input.constant, count, run);
    } else if (input.prologue == Prologue::kRmsNorm) {
      for (int i = 0; i < count; ++i) run[i] = x[first + i] * factor * operands[first + i];
    } else {
      for (int i = 0; i < count; ++i) run[i] = x[first + i] * sigmoid(operands[first + i]);
    }
    encoded.encode(row, first, run, count);
  }
}

}  // namespace

void EncodedRows::reset(const FormatKernels& kernels, int rows, int columns) {
  kernels_ = &kernels;
  // An odd number of lines, so that a tile's rows fall into different cache sets.
  stride_ =
      round_up<size_t>(ceil_div(columns, kBlockColumns) * kernels.encoded_block_bytes, 2 * kLineBytes) + kLineBytes;
  bytes_.resize(std::max(bytes_.size(), rows * stride_));
}

void EncodedRows::encode(int row, int first_column, const float* x, int columns) {
  const int whole = columns / kBlockColumns * kBlockColumns;
  kernels_->encode(x, whole, at(row, first_column));
  if (whole == columns) return;
  float last[kBlockColumns] = {};
  std::copy(x + whole, x + columns, last);
  kernels_->encode(last, kBlockColumns, at(row, first_column + whole));
}

void add_panels(Tile& tile, const Matrix& matrix, int first, int count) {
  tile.shape = matrix;
  tile.blocks = matrix.blocks();
  tile.next_panel_offset = static_cast<size_t>(count) * matrix.panel_bytes;
  for (int index = first; index < std::min(first + count, matrix.panels()); ++index) {
    tile.panels[tile.panel_count++] = matrix.panel(index);
  }
}

void linear(const Context& context, EncodedRows& scratch, const Matrix& matrix, const LinearInput& input, Rows out) {
  const Rows x = input.x;
  const FormatKernels& kernels = context.kernels.of(matrix.format, x.count);
  scratch.reset(kernels, x.count, x.width);
  context.for_each(x.count, x.width, [&](int row) { encode_input(context, input, row, scratch); });

  const int groups = x.width / matrix.columns;
  const int group_rows = matrix.rows / groups;
  const int tiles_per_group = ceil_div(group_rows, kTileRows);
  const int token_tiles = ceil_div(x.count, kTileTokens);
  context.pool.parallel_for(groups * tiles_per_group * token_tiles, [&](int task, int /*worker*/) {
    const int first_token = task % token_tiles * kTileTokens;
    const int group = task / token_tiles / tiles_per_group;
    const int row_in_group = task / token_tiles % tiles_per_group * kTileRows;
    const int first_row = group * group_rows + row_in_group;
    const int rows = std::min(kTileRows, group_rows - row_in_group);

    Tile tile;
    add_panels(tile, matrix, first_row / kPanelRows, ceil_div(rows, kPanelRows));
    tile.tokens = std::min(kTileTokens, x.count - first_token);
    for (int i = 0; i < tile.tokens; ++i) tile.inputs[i] = scratch.at(first_token + i, group * matrix.columns);
    TileSums sums;
    kernels.multiply(tile, sums);
    for (int i = 0; i < tile.tokens; ++i) std::copy_n(sums.of[i], rows, out.row(first_token + i) + first_row);
  });
}

}  // namespace tandem::cpu
