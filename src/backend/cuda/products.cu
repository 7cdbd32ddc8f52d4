// Dense and per-expert matrix products on tensor cores, straight from the packed layout.

#include "backend/cuda/products.h"

#include "backend/cuda/fragments.cuh"

namespace tandem::cuda {
namespace {

constexpr int kChunkBlocks = 4;  // loaded together
constexpr int kChunkColumns = kChunkBlocks * kBlockColumns;
constexpr int kMaxNarrowWarps = 16;
constexpr uint32_t kWarpPrefetchBytes = 4096;
constexpr int kWideWarps = 4;
constexpr int kWarpPanels = 2;
constexpr int kWidePanels = kWideWarps * kWarpPanels;

struct Product {
  Matrix matrix;   // for experts, only its shape
  int group_rows;  // rows that read the same columns of x
  Rows x;
  const Bf16* rounded_x;  // for the wide kernel
  Rows out;
  ExpertProduct experts;
};

// What a block works on: grid x runs over panels, y over tiles of tokens, z over projections.
struct Work {
  Matrix matrix;
  int first;  // row of the output
  int count;
  int first_panel;
  int end_panel;
  int x_column;
  int out_column;

  __device__ Work(const Product& product, int tile_tokens, int block_panels) : matrix(product.matrix) {
    if (product.experts.tiles == nullptr) {
      first = blockIdx.y * tile_tokens;
      count = min(tile_tokens, product.out.count - first);
    } else {
      const ExpertTile tile = product.experts.tiles[blockIdx.y];
      first = tile.first;
      count = tile.count;
      if (count > 0) {
        const ExpertSlice& slice = tile.slices[product.experts.slice];
        const int projection = product.experts.first + blockIdx.z;
        matrix = projection == kGate ? slice.gate : projection == kUp ? slice.up : slice.down;
      }
    }
    const int group_panels = ceil_div(product.group_rows, kPanelRows);
    const int group_blocks = ceil_div(group_panels, block_panels);
    const int group = blockIdx.x / group_blocks;
    first_panel = group * group_panels + blockIdx.x % group_blocks * block_panels;
    end_panel = (group + 1) * group_panels;
    x_column = group * matrix.columns;
    out_column = blockIdx.z * matrix.rows;
  }

  __device__ size_t input_row(const Product& product, int token) const {
    return product.experts.input_rows != nullptr ? product.experts.input_rows[first + token] : first + token;
  }
};

// A block takes one panel, and its warps share out the columns.
template <class F>
__global__ void __launch_bounds__(kMaxNarrowWarps* kWarp) narrow_kernel(const __grid_constant__ Product product) {
  __shared__ float partial[kMaxNarrowWarps][kNarrowTile * kPanelRows];
  const bool constant_weights = product.experts.tiles == nullptr;
  if (!constant_weights) await_earlier_kernels();
  const Work work(product, kNarrowTile, 1);
  if (work.count == 0) return;
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int warps = blockDim.x / kWarp;
  const int blocks = work.matrix.columns / kBlockColumns;
  const std::byte* panel = work.matrix.panel(work.first_panel);
  // The warps keep the cache a fixed distance ahead of them.
  const auto prefetch_panel = [&](uint32_t offset, uint32_t bytes) {
    if (lane_index() == 0 && offset < work.matrix.panel_bytes)
      prefetch(panel + offset, min(bytes, work.matrix.panel_bytes - offset));
  };
  const uint32_t chunk_bytes = F::block_offset(kChunkBlocks) - F::block_offset(0);
  prefetch_panel(warp_index() * kWarpPrefetchBytes, kWarpPrefetchBytes);
  if (constant_weights) await_earlier_kernels();
  // Lanes beyond the last token repeat it, and their sums are dropped.
  const float* x = product.x.row(work.input_row(product, min(g, work.count - 1))) + work.x_column + 8 * t;

  float sums[4] = {};
  for (int first = warp_index() * kChunkBlocks; first < blocks; first += warps * kChunkBlocks) {
    prefetch_panel(warps * kWarpPrefetchBytes + first / kChunkBlocks * chunk_bytes, chunk_bytes);
    Fragment<F> fragments[kChunkBlocks];
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) fragments[i].load(panel, work.matrix.columns, min(first + i, blocks - 1));
    uint4 inputs[kChunkBlocks];
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) {
      const uint4 input = load_as_bf16(x + min(first + i, blocks - 1) * kBlockColumns);
      inputs[i] = first + i < blocks ? input : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) fragments[i].operand().multiply_add(sums, inputs[i]);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) partial[warp_index()][(2 * t + i % 2) * kPanelRows + 2 * g + i / 2] = sums[i];
  __syncthreads();
  for (int cell = threadIdx.x; cell < work.count * kPanelRows; cell += blockDim.x) {
    float sum = 0;
    for (int warp = 0; warp < warps; ++warp) sum += partial[warp][cell];
    const int row = work.first_panel * kPanelRows + cell % kPanelRows;
    if (row < work.matrix.rows) product.out.row(work.first + cell / kPanelRows)[work.out_column + row] = sum;
  }
}

// A block takes eight panels and 64 tokens. Tokens pass through shared memory; each warp loads its own two panels
// into registers, one chunk ahead.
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
  const int columns = work.matrix.columns;
  const int blocks = columns / kBlockColumns;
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
                 source + static_cast<size_t>(input_rows[pass]) * product.x.width, column < columns);
    }
  };
  Fragment<F> fragments[kChunkBlocks][kWarpPanels];
  const auto fetch_weights = [&](int chunk, int i) {
#pragma unroll
    for (int p = 0; p < kWarpPanels; ++p) {
      fragments[i][p].load(work.matrix.panel(min(first_panel + p, work.end_panel - 1)), columns,
                           min(chunk * kChunkBlocks + i, blocks - 1));
    }
  };

  fetch_inputs(0);
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) fetch_weights(0, i);
  float sums[kWarpPanels][kWideTile / 8][4] = {};
  const int chunks = ceil_div(blocks, kChunkBlocks);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    await_copies();
    __syncthreads();
    if (chunk + 1 < chunks) fetch_inputs(chunk + 1);
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) {
      const Operand operands[kWarpPanels] = {fragments[i][0].operand(), fragments[i][1].operand()};
      fetch_weights(chunk + 1, i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half * kWideTile / 2 >= work.count) break;
#pragma unroll
        for (int octet = half * 4; octet < half * 4 + 4; ++octet) {
          const uint4 x = inputs[chunk % 2][octet * 8 + g][i * 4 + t];
#pragma unroll
          for (int p = 0; p < kWarpPanels; ++p) operands[p].multiply_add(sums[p][octet], x);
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

__global__ void round_kernel(Rows x, Bf16* rounded) {
  await_earlier_kernels();
  Bf16* target = rounded + static_cast<size_t>(blockIdx.x) * x.width;
  for (int i = threadIdx.x * 8; i < x.width; i += blockDim.x * 8) {
    *reinterpret_cast<uint4*>(target + i) = load_as_bf16(x.row(blockIdx.x) + i);
  }
}

void multiply(Queue queue, Product product, int tile_tokens, int tiles) {
  const Matrix& matrix = product.matrix;
  require(vectorizable(product.x) && vectorizable(product.out), "rows of a product are aligned");
  const int groups = matrix.rows / product.group_rows;
  const int group_panels = ceil_div(product.group_rows, kPanelRows);
  with_format(matrix.format, [&](auto type) {
    using F = decltype(type);
    if (tile_tokens == kNarrowTile) {
      const dim3 grid(groups * group_panels, tiles, product.experts.projections);
      // Enough warps to fill the GPU, with as few to a panel as that allows.
      const int wanted = ceil_div<int>(queue.multiprocessors * 48, grid.x * grid.y * grid.z);
      int warps = 4;
      while (warps < lesser(wanted, kMaxNarrowWarps)) warps *= 2;
      warps = lesser(warps, ceil_div(matrix.columns, kChunkColumns));
      launch("a narrow product", narrow_kernel<F>, queue, grid, warps * kWarp, 0, product);
      return;
    }
    auto* rounded = queue.take<Bf16>(static_cast<size_t>(product.x.count) * product.x.width);
    launch("rounding a product's input", round_kernel, queue, product.x.count, 256, 0, product.x, rounded);
    product.rounded_x = rounded;
    const dim3 grid(groups * ceil_div(group_panels, kWidePanels), tiles, product.experts.projections);
    launch("a wide product", wide_kernel<F>, queue, grid, kWideWarps * kWarp, 0, product);
  });
}

}  // namespace

void linear(Queue queue, const Matrix& matrix, Rows x, Rows out) {
  const int tile_tokens = x.count <= 3 * kNarrowTile ? kNarrowTile : kWideTile;
  multiply(queue, {matrix, matrix.rows / (x.width / matrix.columns), x, nullptr, out, {}}, tile_tokens,
           ceil_div(x.count, tile_tokens));
}

void multiply_experts(Queue queue, const ExpertProduct& experts, const Matrix& shape, Rows x, Rows out) {
  multiply(queue, {shape, shape.rows, x, nullptr, out, experts}, experts.tile_tokens, experts.tile_count);
}

}  // namespace tandem::cuda
