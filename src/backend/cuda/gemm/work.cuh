#pragma once

#include "backend/cuda/gemm/dequant.cuh"
#include "backend/cuda/gemm/gemm.h"

namespace tandem::cuda {

// What a block works on: grid x runs over panels, y over tiles of tokens, z over slices and projections.
struct Work {
  Matrix matrix;
  const ExpertSlice* slice = nullptr;
  int first;           // row of the output
  int first_pick = 0;  // the same, counted within its slice
  int count;
  int first_panel;
  int end_panel;
  int x_column;
  int out_column = 0;

  __device__ Work(const Product& product, int block_panels, uint3 block) : matrix(product.matrix) {
    if (product.experts.tiles == nullptr) {
      first = block.y * product.tile_tokens;
      count = min(product.tile_tokens, product.tokens - first);
    } else {
      const ExpertTile tile = product.experts.tiles[block.y];
      const int nth_slice = block.z / product.experts.projections;
      const int nth_projection = block.z % product.experts.projections;
      first_pick = tile.first;
      first = nth_slice * product.tokens + tile.first;
      out_column = nth_projection * matrix.rows;
      count = tile.count;
      if (count > 0) {
        slice = tile.slices + product.experts.slice + nth_slice;
        const int projection = product.experts.first + nth_projection;
        matrix = projection == kGate ? slice->gate : projection == kUp ? slice->up : slice->down;
      }
    }
    const int group_panels = ceil_div(product.group_rows, kPanelRows);
    const int group_blocks = ceil_div(group_panels, block_panels);
    const int group = block.x / group_blocks;
    first_panel = group * group_panels + block.x % group_blocks * block_panels;
    end_panel = (group + 1) * group_panels;
    x_column = group * matrix.columns;
  }

  __device__ int input_row(const Product& product, int token) const {
    return product.experts.input_rows != nullptr ? product.experts.input_rows[first_pick + token] : first + token;
  }
};

// For results that are rounded to BF16 next.
__device__ __forceinline__ float fast_swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  return __fdividef(gate, 1 + __expf(-gate)) * lesser(greater(up, -limit), limit);
}

// The type that a format's kernels are instantiated for.
template <class F>
using KernelFormat = std::conditional_t<HasOwnKernels<F>, F, AnyIntegerFormat>;

}  // namespace tandem::cuda
