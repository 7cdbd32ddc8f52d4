#pragma once

// What the two GEMM kernels share: a block's tile of tokens, its place in the grid, and the writing of its sums.

#include "backend/cuda/gemm/work.cuh"

namespace tandem::cuda {

inline constexpr int kMostWarps = 8;
inline constexpr int kWarpPanels = 2;
inline constexpr int kPieces = kChunkColumns / 8;  // of 16 bytes, in a token's chunk

template <int Octets>
using Accumulators = float[kWarpPanels][Octets][4];

// Blocks start in order of x and then of y. This gives those of a dense product a few tiles at a time instead of one,
// so that they share the weights in L2.
__device__ __forceinline__ uint3 place_of_block(const Product& product) {
  constexpr unsigned kTilesTogether = 8;
  if (!product.is_dense()) return blockIdx;
  const unsigned first = blockIdx.y / kTilesTogether * kTilesTogether;
  const unsigned tiles = min(kTilesTogether, gridDim.y - first);
  const unsigned index = (blockIdx.y - first) * gridDim.x + blockIdx.x;
  return {index / tiles, first + index % tiles, 0};
}

// A chunk of columns of a tile's tokens, in shared memory. Odd tokens swap neighbouring blocks, against bank conflicts.
struct ChunkInputs {
  uint4* pieces;

  __device__ __forceinline__ uint4& at(int token, int piece) const {
    return pieces[token * kPieces + (piece ^ token % 2 * 4)];
  }
  // This lane's operand for an octet of tokens and a block of columns.
  __device__ __forceinline__ uint4 operand(int octet, int block) const {
    return (&at(lane_index() / 4, block % 2 * 4 + lane_index() % 4))[octet * 8 * kPieces + block / 2 * 8];
  }
};

// Calls write(token, cell) for this lane's tokens. `cell(p, r)` is the sum of row 2g + r of panel p.
template <int Octets, class Write>
__device__ __forceinline__ void for_each_token(const Accumulators<Octets>& sums, int tokens, const Write& write) {
#pragma unroll
  for (int i = 0; i < 2 * Octets; ++i) {
    const int token = i / 2 * 8 + lane_index() % 4 * 2 + i % 2;
    if (token < tokens) write(token, [&](int p, int r) { return sums[p][i / 2][2 * r + i % 2]; });
  }
}

template <int Octets>
__device__ __forceinline__ void write_sums(const Accumulators<Octets>& sums, const Work& work, int matrix_rows,
                                           int first_panel, const GemmOutput& out) {
  const int row = first_panel * kPanelRows + first_row();
  const int rows = min(work.end_panel * kPanelRows, matrix_rows);
  const size_t start = static_cast<size_t>(work.first) * out.stride;
  if (out.kind == GemmOutput::kFloat) {
    float* corner = static_cast<float*>(out.data) + start + row;
    for_each_token(sums, work.count, [&](int token, const auto& cell) {
#pragma unroll
      for (int p = 0; p < kWarpPanels; ++p) {
        float* target = corner + token * out.stride + p * kPanelRows;
        if (row + p * kPanelRows + 1 < rows) {
          *reinterpret_cast<float2*>(target) = {cell(p, 0), cell(p, 1)};
        } else if (row + p * kPanelRows < rows) {
          *target = cell(p, 0);
        }
      }
    });
  } else if (out.kind == GemmOutput::kBf16) {
    Bf16* corner = static_cast<Bf16*>(out.data) + start + row;
    for_each_token(sums, work.count, [&](int token, const auto& cell) {
#pragma unroll
      for (int p = 0; p < kWarpPanels; ++p) {
        if (row + p * kPanelRows < rows)
          *reinterpret_cast<uint32_t*>(corner + token * out.stride + p * kPanelRows) =
              pack_bf16(cell(p, 0), cell(p, 1));
      }
    });
  } else if (row < out.stride) {
    Bf16* corner = static_cast<Bf16*>(out.data) + start + RoundedRows::place_of(row);
    for_each_token(sums, work.count, [&](int token, const auto& cell) {
      const auto activation = [&](int r) { return fast_swiglu(cell(0, r), cell(1, r), out.swiglu_limit); };
      *reinterpret_cast<uint32_t*>(corner + token * out.stride) =
          row < rows ? pack_bf16(activation(0), activation(1)) : 0;
    });
  }
}

// The faster kernel, for blocks of kMostWarps and tiles of kWideTile.
bool suits_staging(const Matrix& matrix);
void staged_gemm(const Queue& queue, dim3 grid, const Product& product, RoundedRows x, const GemmOutput& out);

}  // namespace tandem::cuda
