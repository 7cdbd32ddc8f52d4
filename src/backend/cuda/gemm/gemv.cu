#include "backend/cuda/gemm/work.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMostWarps = 16;
constexpr int kWarpsPerMultiprocessor = 12;  // with more, the blocks of a product no longer all fit at once

// Adds one chunk of columns to a warp's sums. The mma's 16 rows are the panel's, and its eight columns are eight
// tokens.
template <class F>
__device__ __forceinline__ void add_chunk(const Chunk<F>& weights, const ChunkPlace& at, const float* x,
                                          int columns_left, float (&sums)[4]) {
  uint4 inputs[kChunkBlocks];
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i)
    inputs[i] = load_quads(x + i * kBlockColumns, columns_left - i * kBlockColumns);
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    add_scaled(sums, multiply(weights.codes(at, i), inputs[i]), sum_inputs<F>(inputs[i]), weights.scales(at, i));
  }
}

// With two tokens at most, column 2i + j holds block i of token j, so one load brings a whole chunk's inputs. Lane
// (g, t) holds columns 2t and 2t + 1 of the result, and keeps them from block t's product alone.
template <class F>
__device__ __forceinline__ void add_chunk_of_pair(const Chunk<F>& weights, const ChunkPlace& at, const float* x,
                                                  int columns_left, float (&sums)[4]) {
  const int input_column = lane_index() / 8 * kBlockColumns;
  const uint4 input = load_quads(x + input_column, columns_left - input_column);
  const int t = lane_index() % 4;
  const Scales<F> scales = weights.scales(at, t);
  Sums<F> kept;
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    const Sums<F> products = multiply(weights.codes(at, i), input);
    if (i == 0 || t == i) kept = products;
  }
  add_scaled(sums, kept, sum_inputs<F>(input), scales);
}

// GEMV, and GEMM for tiles of up to eight tokens (two with Pair), which are bound by reading the weights. A block takes
// one panel of 16 rows. Its warps split the columns in chunks, and add up their sums in shared memory. Each warp loads
// its next chunk while it multiplies one.
//
// Dense weights never change, so their first loads start before the previous kernel has ended. An expert's address
// comes from group_kernel, and has to be waited for.
template <class F, bool Pair>
__global__ void __launch_bounds__(kMostWarps* kWarp)
    gemv_kernel(const __grid_constant__ Product product, Rows input, Rows out) {
  __shared__ float partial[kMostWarps][kNarrowTile * kPanelRows];
  const bool constant_weights = product.experts.tiles == nullptr;
  if (!constant_weights) await_earlier_kernels();
  const Work work(product, 1, blockIdx);
  if (work.count == 0) return;
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int warps = blockDim.x / kWarp;
  const int columns = work.matrix.columns;
  const std::byte* panel = work.matrix.panel(work.first_panel);
  Chunk<F> even;
  Chunk<F> odd;
  const auto place = [&](int chunk) { return ChunkPlace{work.matrix, panel, chunk}; };
  load(even, place(warp_index()));
  load(odd, place(warp_index() + warps));
  if (constant_weights) await_earlier_kernels();

  // Lanes beyond the last token repeat it, and their sums are dropped.
  const float* x = input.row(work.input_row(product, min(Pair ? g % 2 : g, work.count - 1))) + work.x_column;
  float sums[4] = {};
  const auto take_turn = [&](Chunk<F>& weights, int chunk) {
    const int column = chunk * kChunkColumns;
    if (column >= columns) return false;
    (Pair ? add_chunk_of_pair<F> : add_chunk<F>)(weights, place(chunk), x + column, columns - column, sums);
    load(weights, place(chunk + 2 * warps));
    return true;
  };
  for (int chunk = warp_index(); take_turn(even, chunk) && take_turn(odd, chunk + warps);) chunk += 2 * warps;

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    partial[warp_index()][(2 * t + i % 2) * kPanelRows + 2 * g + i / 2] =
        Pair ? warp_reduce<4>(sums[i], Sum{}) : sums[i];
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < work.count * kPanelRows; cell += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += partial[warp][cell];
    const int row = work.first_panel * kPanelRows + cell % kPanelRows;
    if (row < work.matrix.rows) out.row(work.first + cell / kPanelRows)[work.out_column + row] = sum;
  }
}

template <bool Pair>
struct KernelOf {
  template <class F>
  auto operator()(F) const {
    return gemv_kernel<KernelFormat<F>, Pair>;
  }
};

}  // namespace

void gemv(const Queue& queue, const Product& product, Rows x, Rows out) {
  static const auto kForPairs = AllFormats::table(KernelOf<true>{});
  static const auto kForMore = AllFormats::table(KernelOf<false>{});
  require(vectorizable(x) && vectorizable(out), "rows of a product are aligned");
  const dim3 grid(product.blocks(1), product.tiles(), product.experts.slices * product.experts.projections);
  // Enough warps to fill the GPU, with as few to a panel as that allows.
  const int wanted = ceil_div<int>(queue.multiprocessors * kWarpsPerMultiprocessor, grid.x * grid.y * grid.z);
  int warps = 2;
  while (warps < lesser(wanted, kMostWarps)) warps *= 2;
  warps = lesser(warps, ceil_div(product.matrix.columns, kChunkColumns));
  const auto& kernels = product.tile_tokens == kPairTile ? kForPairs : kForMore;
  launch("a GEMV", kernels[static_cast<size_t>(product.matrix.format)], queue, grid, warps * kWarp, 0, product, x, out);
}

}  // namespace tandem::cuda
