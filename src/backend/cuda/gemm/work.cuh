#pragma once

#include "backend/cuda/gemm/dequant.cuh"
#include "backend/cuda/gemm/gemm.h"

namespace tandem::cuda {

// What a block works on: grid x runs over panels, y over tiles of tokens, z over slices.
struct Work {
  const std::byte* weights;  // with the shape of Product::matrix
  const std::byte* up_weights = nullptr;
  int first;           // row of the output
  int first_pick = 0;  // the same, counted within its slice
  int count;
  int first_panel;
  int end_panel;
  int x_column;

  __device__ __forceinline__ Work(const Product& product, int block_panels, uint3 block)
      : weights(product.matrix.data) {
    const ExpertProduct& experts = product.experts;
    if (product.is_dense()) {
      first = block.y * product.tile_tokens;
      count = min(product.tile_tokens, product.tokens - first);
    } else {
      ExpertTile tile{experts.table, static_cast<int>(block.y), 1};
      if (experts.picks != nullptr) {
        tile.slices += __ldcg(&experts.picks[block.y].expert) * experts.table_slices;
      } else {
        tile = load_early<uint4>(experts.tiles + block.y);
      }
      first_pick = tile.first;
      first = block.z * product.tokens + tile.first;
      count = tile.count;
      if (count > 0) {
        const ExpertSlice* slice = tile.slices + experts.slice + block.z;
        up_weights = load_early<unsigned long long>(&slice->up.data);
        weights = load_early<unsigned long long>(&(&slice->gate + experts.projection)->data);
        if (load_early<unsigned long long>(&slice->gate.data) == nullptr) count = 0;
      }
    }
    const int group_panels = ceil_div(product.group_rows, kPanelRows);
    const int group_blocks = ceil_div(group_panels, block_panels);
    const int group = block.x / group_blocks;
    first_panel = group * group_panels + block.x % group_blocks * block_panels;
    end_panel = (group + 1) * group_panels;
    x_column = group * product.matrix.columns;
  }

  // Beyond the last panel it gives that one.
  __device__ __forceinline__ const std::byte* panel(const Product& product, int index, const std::byte* matrix) const {
    return matrix + static_cast<size_t>(min(index, end_panel - 1)) * product.matrix.panel_bytes;
  }

  __device__ __forceinline__ int input_row(const Product& product, int token) const {
    const ExpertProduct& experts = product.experts;
    if (experts.picks != nullptr && experts.projection != kDown) return 0;
    return experts.input_rows != nullptr ? __ldcg(experts.input_rows + first_pick + token) : first + token;
  }

 private:
  template <class Word, class T>
  __device__ __forceinline__ static T load_early(const T* address) {
    const Word word = __ldcg(reinterpret_cast<const Word*>(address));
    return load_as<T>(&word);
  }
};

// For results that are rounded to BF16 next.
__device__ __forceinline__ float fast_swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  return gate * fast_sigmoid(gate) * lesser(greater(up, -limit), limit);
}

inline bool vectorizable(const LinearInput& input) {
  return vectorizable(input.x) && reinterpret_cast<uintptr_t>(input.operands) % 16 == 0 &&
         input.operand_stride % 4 == 0;
}

// The type that a format's kernels are instantiated for.
template <class F>
using KernelFormat = std::conditional_t<HasOwnKernels<F>, F, AnyIntegerFormat>;

}  // namespace tandem::cuda
