// Dense and per-expert matrix products on tensor cores, straight from the packed layout.

#include "backend/cuda/gemm/gemm.h"

#include "backend/cuda/gemm/dequant.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMaxNarrowWarps = 16;
constexpr int kNarrowWarpsPerMultiprocessor = 12;  // with more, the blocks of a product no longer all fit at once
constexpr int kWideWarps = 4;
constexpr int kWarpPanels = 2;
constexpr int kWidePanels = kWideWarps * kWarpPanels;

// The arguments of out = x * matrix^T, where x is [tokens, columns] and `out` is [tokens, rows].
struct Product {
  Matrix matrix;   // for experts, only its shape
  int group_rows;  // rows that read the same columns of x
  Rows x;
  const Bf16* rounded_x;  // for the wide kernel
  Rows out;
  ExpertProduct experts;
  int slice_rows;
};

// What a block works on: grid x runs over panels, y over tiles of tokens, z over slices and projections.
struct Work {
  Matrix matrix;
  int first;           // row of the output
  int first_pick = 0;  // the same, counted within its slice
  int count;
  int first_panel;
  int end_panel;
  int x_column;
  int out_column = 0;

  __device__ Work(const Product& product, int tile_tokens, int block_panels) : matrix(product.matrix) {
    if (product.experts.tiles == nullptr) {
      first = blockIdx.y * tile_tokens;
      count = min(tile_tokens, product.out.count - first);
    } else {
      const ExpertTile tile = product.experts.tiles[blockIdx.y];
      const int nth_slice = blockIdx.z / product.experts.projections;
      const int nth_projection = blockIdx.z % product.experts.projections;
      first_pick = tile.first;
      first = nth_slice * product.slice_rows + tile.first;
      out_column = nth_projection * matrix.rows;
      count = tile.count;
      if (count > 0) {
        const ExpertSlice& slice = tile.slices[product.experts.slice + nth_slice];
        const int projection = product.experts.first + nth_projection;
        matrix = projection == kGate ? slice.gate : projection == kUp ? slice.up : slice.down;
      }
    }
    const int group_panels = ceil_div(product.group_rows, kPanelRows);
    const int group_blocks = ceil_div(group_panels, block_panels);
    const int group = blockIdx.x / group_blocks;
    first_panel = group * group_panels + blockIdx.x % group_blocks * block_panels;
    end_panel = (group + 1) * group_panels;
    x_column = group * matrix.columns;
  }

  __device__ size_t input_row(const Product& product, int token) const {
    return product.experts.input_rows != nullptr ? product.experts.input_rows[first_pick + token] : first + token;
  }
};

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
__global__ void __launch_bounds__(kMaxNarrowWarps* kWarp) narrow_kernel(const __grid_constant__ Product product) {
  __shared__ float partial[kMaxNarrowWarps][kNarrowTile * kPanelRows];
  const bool constant_weights = product.experts.tiles == nullptr;
  if (!constant_weights) await_earlier_kernels();
  const Work work(product, kNarrowTile, 1);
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
  const float* x = product.x.row(work.input_row(product, min(Pair ? g % 2 : g, work.count - 1))) + work.x_column;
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
    if (row < work.matrix.rows) product.out.row(work.first + cell / kPanelRows)[work.out_column + row] = sum;
  }
}

// GEMM for prefill, which is bound by arithmetic. A block computes eight panels (128 rows) for 64 tokens. The tokens
// come from round_kernel, and are double-buffered in shared memory as all warps need them. Each warp loads its own two
// panels straight into registers, one chunk ahead.
template <class F>
__global__ void __launch_bounds__(kWideWarps* kWarp) wide_kernel(const __grid_constant__ Product product) {
  constexpr int kPieces = kChunkColumns / 8;  // of 16 bytes, in a token's chunk
  constexpr int kTokensPerPass = kWideWarps * kWarp / kPieces;
  __shared__ uint4 inputs[2][kWideTile][kPieces + 4];  // padded against bank conflicts
  await_earlier_kernels();
  const Work work(product, kWideTile, kWidePanels);
  if (work.count == 0) return;
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int columns = round_up(work.matrix.columns, kBlockColumns);
  const size_t input_stride = round_up(product.x.width, kBlockColumns);
  const int first_panel = work.first_panel + warp_index() * kWarpPanels;

  const int piece = threadIdx.x % kPieces;
  int input_rows[kWideTile / kTokensPerPass];
#pragma unroll
  for (int pass = 0; pass < kWideTile / kTokensPerPass; ++pass) {
    input_rows[pass] =
        work.input_row(product, min(pass * kTokensPerPass + static_cast<int>(threadIdx.x) / kPieces, work.count - 1));
  }
  const auto fetch_inputs = [&](int chunk) {
    const int column = chunk * kChunkColumns + piece * 8;
    const Bf16* source = product.rounded_x + work.x_column + min(column, columns - 8);
#pragma unroll
    for (int pass = 0; pass < kWideTile / kTokensPerPass; ++pass) {
      copy_async(&inputs[chunk % 2][pass * kTokensPerPass + threadIdx.x / kPieces][piece],
                 source + input_rows[pass] * input_stride, column < columns);
    }
  };
  const auto place = [&](int p, int chunk) {
    return ChunkPlace{work.matrix, work.matrix.panel(min(first_panel + p, work.end_panel - 1)), chunk};
  };

  fetch_inputs(0);
  Chunk<F> weights[kWarpPanels];
#pragma unroll
  for (int p = 0; p < kWarpPanels; ++p) load(weights[p], place(p, 0));
  float sums[kWarpPanels][kWideTile / 8][4] = {};
  const int chunks = ceil_div(columns, kChunkColumns);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    await_copies();
    __syncthreads();
    if (chunk + 1 < chunks) fetch_inputs(chunk + 1);
#pragma unroll(HeldFormat<F> ? kChunkBlocks : 1)
    for (int i = 0; i < kChunkBlocks; ++i) {
      Codes<F> codes[kWarpPanels];
      Scales<F> scales[kWarpPanels];
#pragma unroll
      for (int p = 0; p < kWarpPanels; ++p) {
        codes[p] = weights[p].codes(place(p, chunk), i);
        scales[p] = weights[p].scales(place(p, chunk), i);
        weights[p].load_block(place(p, chunk + 1), i);
        if (i == (HeldFormat<F> ? kChunkBlocks - 1 : 0)) weights[p].load_scales(place(p, chunk + 1));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half * kWideTile / 2 >= work.count) break;
#pragma unroll
        for (int octet = half * 4; octet < half * 4 + 4; ++octet) {
          const uint4 x = inputs[chunk % 2][octet * 8 + g][i * 4 + t];
          const Sums<F> input_sums = sum_inputs<F>(x);
#pragma unroll
          for (int p = 0; p < kWarpPanels; ++p)
            add_scaled(sums[p][octet], multiply(codes[p], x), input_sums, scales[p]);
        }
      }
    }
  }

#pragma unroll
  for (int p = 0; p < kWarpPanels; ++p) {
    const int row = (first_panel + p) * kPanelRows + 2 * g;
    if (first_panel + p >= work.end_panel || row >= work.matrix.rows) continue;
#pragma unroll
    for (int cell = 0; cell < kWideTile / 4; ++cell) {
      const int token = cell / 2 * 8 + 2 * t + cell % 2;
      if (token >= work.count) continue;
      float* target = product.out.row(work.first + token) + work.out_column + row;
      const float2 pair{sums[p][cell / 2][cell % 2], sums[p][cell / 2][cell % 2 + 2]};
      if (row + 1 < work.matrix.rows) {
        *reinterpret_cast<float2*>(target) = pair;
      } else {
        *target = pair.x;
      }
    }
  }
}

// Converts x to BF16 once for all blocks of wide_kernel, with a block for each token. `rounded` is scratch memory,
// [tokens, width padded to 32]. Each 32 columns are reordered so that a lane gets its mma operand in one 16-byte load.
__global__ void round_kernel(Rows x, Bf16* rounded) {
  await_earlier_kernels();
  const int width = round_up(x.width, kBlockColumns);
  Bf16* target = rounded + static_cast<size_t>(blockIdx.x) * width;
  for (int i = threadIdx.x * 8; i < width; i += blockDim.x * 8) {
    const int block_start = i / kBlockColumns * kBlockColumns;
    *reinterpret_cast<uint4*>(target + i) = load_quads(x.row(blockIdx.x) + block_start, x.width - block_start);
  }
}

struct ProductKernels {
  void (*pair)(Product);
  void (*narrow)(Product);
  void (*wide)(Product);
};

struct KernelsOf {
  template <class Published>
  ProductKernels operator()(Published) const {
    using F = std::conditional_t<HasOwnKernels<Published>, Published, AnyIntegerFormat>;
    return {narrow_kernel<F, true>, narrow_kernel<F, false>, wide_kernel<F>};
  }
};

void multiply(Queue queue, Product product, int tile_tokens, int tiles) {
  static const auto kKernels = AllFormats::table(KernelsOf{});
  const Matrix& matrix = product.matrix;
  const ProductKernels& kernels = kKernels[static_cast<size_t>(matrix.format)];
  require(vectorizable(product.x) && vectorizable(product.out), "rows of a product are aligned");
  const int groups = matrix.rows / product.group_rows;
  const int group_panels = ceil_div(product.group_rows, kPanelRows);
  const int depth = product.experts.slices * product.experts.projections;
  if (tile_tokens != kWideTile) {
    const dim3 grid(groups * group_panels, tiles, depth);
    // Enough warps to fill the GPU, with as few to a panel as that allows.
    const int wanted = ceil_div<int>(queue.multiprocessors * kNarrowWarpsPerMultiprocessor, grid.x * grid.y * grid.z);
    int warps = 2;
    while (warps < lesser(wanted, kMaxNarrowWarps)) warps *= 2;
    warps = lesser(warps, ceil_div(matrix.columns, kChunkColumns));
    launch("a narrow product", tile_tokens == kPairTile ? kernels.pair : kernels.narrow, queue, grid, warps * kWarp, 0,
           product);
    return;
  }
  auto* rounded = queue.take<Bf16>(static_cast<size_t>(product.x.count) * round_up(product.x.width, kBlockColumns));
  launch("rounding a product's input", round_kernel, queue, product.x.count, 256, 0, product.x, rounded);
  product.rounded_x = rounded;
  const dim3 grid(groups * ceil_div(group_panels, kWidePanels), tiles, depth);
  launch("a wide product", kernels.wide, queue, grid, kWideWarps * kWarp, 0, product);
}

}  // namespace

void linear(Queue queue, const Matrix& matrix, Rows x, Rows out) {
  const int tile_tokens = x.count <= kPairTile ? kPairTile : x.count <= 3 * kNarrowTile ? kNarrowTile : kWideTile;
  multiply(queue, {matrix, matrix.rows / (x.width / matrix.columns), x, nullptr, out, {}}, tile_tokens,
           ceil_div(x.count, tile_tokens));
}

void multiply_experts(Queue queue, const ExpertProduct& experts, const Matrix& shape, Rows x, Rows out) {
  multiply(queue, {shape, shape.rows, x, nullptr, out, experts, out.count / experts.slices}, experts.tile_tokens,
           experts.tile_count);
}

}  // namespace tandem::cuda
