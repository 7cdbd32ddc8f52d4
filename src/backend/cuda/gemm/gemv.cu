#include "backend/cuda/gemm/chunk_feed.cuh"
#include "backend/cuda/gemm/work.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMostWarps = 16;

// One token's 8-bit product is bound by memory alone, and has registers to spare.
template <class F, int Tile>
constexpr bool uses_ring() {
  if constexpr (HeldFormat<F>) return kChunkBytes<F> < (Tile == kPairTile ? 2048 : 4096);
  return false;
}

template <class F, int Tile>
using ChunkFeed = std::conditional_t<uses_ring<F, Tile>(), RingFeed<F>, RegisterFeed<F>>;

// That a multiprocessor has registers for.
template <class F, int Tile>
constexpr int kResidentWarps = Tile > kNarrowTile || std::same_as<F, F32Format> ||
                                       (HeldFormat<F> && !uses_ring<F, Tile>())
                                   ? kMostWarps
                                   : 24;

// A lane's inputs of one chunk, for a token of each octet.
template <int Octets>
struct OctetInputs {
  uint4 of[kChunkBlocks][Octets];

  __device__ __forceinline__ OctetInputs(const uint4* const (&x)[Octets], int tokens, const ChunkPlace& at) {
#pragma unroll
    for (int i = 0; i < kChunkBlocks * Octets; ++i)
      of[i / Octets][i % Octets] = at.has_block(i / Octets) && (i % Octets == 0 || i % Octets * 8 < tokens)
                                       ? x[i % Octets][4 * at.block(i / Octets)]
                                       : uint4{};
  }
};

// Adds one chunk of columns to a warp's sums. The mma's 16 rows are the panel's, and its eight columns are an octet of
// tokens.
template <class F, int Octets>
__device__ __forceinline__ void add_chunk(const Chunk<F>& weights, const ChunkPlace& at,
                                          const OctetInputs<Octets>& inputs, float (&sums)[Octets][4]) {
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    const Codes<F> codes = weights.codes(at, i);
    const Scales<F> scales = weights.scales(at, i);
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet)
      add_scaled(sums[octet], multiply(codes, inputs.of[i][octet]), sum_inputs<F>(inputs.of[i][octet]), scales);
  }
}

// With two tokens at most, column 2i + j holds block i of token j, so one load brings a whole chunk's inputs. Lane
// (g, t) holds columns 2t and 2t + 1 of the result, and keeps them from block t's product alone.
template <class F>
__device__ __forceinline__ void add_chunk_of_pair(const Chunk<F>& weights, const ChunkPlace& at, uint4 input,
                                                  float (&sums)[4]) {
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

// A lane's eight inputs of one chunk for add_chunk_of_pair(). They get a norm's weights, and its factor is left for the
// sums.
struct PairInputs {
  float4 values[2];
  float4 weights[2];

  __device__ __forceinline__ PairInputs(const float* x, const float* norm_weights, const ChunkPlace& at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int column = at.index * kChunkColumns + lane_index() / 8 * kBlockColumns + lane_index() % 4 * 4 + 16 * half;
      values[half] = column < at.shape.columns ? quad_at(x, column) : float4{};
      if (norm_weights != nullptr) weights[half] = quad_at(norm_weights, min(column, at.shape.columns - 4));
    }
  }

  __device__ __forceinline__ uint4 round(bool normalizes, float& squares) const {
    if (normalizes) squares += dot(values[0], values[0]) + dot(values[1], values[1]);
    const float4 a = normalizes ? times(values[0], weights[0]) : values[0];
    const float4 b = normalizes ? times(values[1], weights[1]) : values[1];
    return {pack_bf16(a.x, a.y), pack_bf16(a.z, a.w), pack_bf16(b.x, b.y), pack_bf16(b.z, b.w)};
  }
};

// How a block's warps divide its work.
struct WarpLayout {
  int split_shift;  // 1 << this warps take one panel, and every so many chunks of it each
  int panels;       // of each matrix; a power of two
};

// GEMV, and GEMM for tiles of up to 32 tokens, which are bound by reading the weights. The warps of a panel add up
// their sums in shared memory. For SwiGLU, the second half of the warps takes the up projection.
//
// The first loads start before the previous kernel has ended, except where that kernel says which experts are picked.
// What comes after is kept short, as fetching instructions takes long while the memory is busy.
template <class F, int Tile, class Input>
__global__ void __launch_bounds__(kResidentWarps<F, Tile>* kWarp, 1)
    gemv_kernel(const __grid_constant__ Product product, const __grid_constant__ Input input, WarpLayout layout,
                const __grid_constant__ GemmOutput out) {
  constexpr bool kPair = Tile == kPairTile;
  constexpr int kOctets = ceil_div(Tile, 8);
  constexpr int kWarpBytes = greater<int>(ChunkFeed<F, Tile>::kSharedBytes, sizeof(float) * Tile * (kPanelRows + 4));
  extern __shared__ uint4 shared[];
  const auto memory_of = [&](int warp) { return reinterpret_cast<std::byte*>(shared) + warp * kWarpBytes; };
  // Each token's sums, and then its squares.
  const auto sums_of = [&](int warp, int token) {
    return reinterpret_cast<float*>(memory_of(warp)) + token * (kPanelRows + 4);
  };
  const bool starts_early = product.is_dense() || product.experts.projection == kDown;
  if (!starts_early) await_earlier_kernels();
  const Work work(product, layout.panels, blockIdx);
  if (work.count == 0) return starts_early ? await_earlier_kernels() : void();
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const Matrix& shape = product.matrix;
  const int splits = 1 << layout.split_shift;
  const int own_panel = warp_index() >> layout.split_shift;
  const std::byte* panel = work.panel(product, work.first_panel + (own_panel & (layout.panels - 1)),
                                      own_panel < layout.panels ? work.weights : work.up_weights);
  const int first_chunk = warp_index() & (splits - 1);
  ChunkFeed<F, Tile> feed({shape, panel, first_chunk}, splits, memory_of(warp_index()));

  // Lanes beyond the last token repeat it, and their sums are dropped.
  float sums[kOctets][4] = {};
  if constexpr (kPair) {
    const float* x = input.x.row(work.input_row(product, min(g % 2, work.count - 1))) + work.x_column;
    if (starts_early) await_earlier_kernels();
    float squares = 0;
    const auto add_chunks = [&](const float* norm_weights, bool normalizes) {
      feed.for_each([&](const ChunkPlace& at) { return PairInputs(x, norm_weights, at); },
                    [&](const Chunk<F>& weights, const ChunkPlace& at, const PairInputs& inputs) {
                      add_chunk_of_pair<F>(weights, at, inputs.round(normalizes, squares), sums[0]);
                    });
    };
    if (input.prologue == Prologue::kNone) {
      add_chunks(nullptr, false);
    } else {
      __builtin_assume(input.operands != nullptr);
      add_chunks(input.operands, true);
      squares = warp_reduce<4>(squares, Sum{});
      squares += __shfl_xor_sync(kAllLanes, squares, 8);
      squares += __shfl_xor_sync(kAllLanes, squares, 16);
    }
    __syncwarp();
    if (g < 2 && t == 0) sums_of(warp_index(), g)[kPanelRows] = squares;
  } else {
    if (starts_early) await_earlier_kernels();
    const uint4* x[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int row = work.input_row(product, min(8 * octet + g, work.count - 1));
      x[octet] = reinterpret_cast<const uint4*>(input.row(row) + work.x_column) + t;
    }
    const auto load = [&](const ChunkPlace& at) { return OctetInputs<kOctets>(x, work.count, at); };
    const auto add = [&](const Chunk<F>& weights, const ChunkPlace& at, const OctetInputs<kOctets>& inputs) {
      add_chunk<F>(weights, at, inputs, sums);
    };
    if constexpr (Tile < kShortTile) {
      feed.for_each(load, add);
    } else {  // so many inputs do not fit in the registers at once
      feed.for_each([](const ChunkPlace&) { return 0; },
                    [&](const Chunk<F>& weights, const ChunkPlace& at, int) { add(weights, at, load(at)); });
    }
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    const float sum = kPair ? warp_reduce<4>(sums[0][i], Sum{}) : sums[i / 4][i % 4];
    if (!kPair || t == 0) sums_of(warp_index(), i / 4 * 8 + 2 * t + i % 2)[2 * g + i % 4 / 2] = sum;
  }
  __syncthreads();

  const int block_rows = layout.panels * kPanelRows;
  const bool gated = out.kind == GemmOutput::kSwiglu;
#pragma unroll 1
  for (int cell = threadIdx.x; cell < work.count * block_rows; cell += blockDim.x) {
    const int token = cell >> (__ffs(block_rows) - 1);
    const int own_row = cell & (block_rows - 1);
    const int first_warp = own_row / kPanelRows << layout.split_shift;
    float sum = 0;
    float up = 0;
    float squares = 0;
#pragma unroll 4
    for (int warp = first_warp; warp < first_warp + splits; ++warp) {
      sum += sums_of(warp, token)[own_row % kPanelRows];
      if (gated) up += sums_of(warp + layout.panels * splits, token)[own_row % kPanelRows];
      if (kPair) squares += sums_of(warp, token)[kPanelRows];
    }
    if constexpr (kPair) {
      if (input.prologue == Prologue::kRmsNorm) sum *= rsqrtf(__fdividef(squares, shape.columns) + input.constant);
    }
    if (gated) sum = fast_swiglu(sum, up, out.swiglu_limit);
    const int row = work.first_panel * kPanelRows + own_row;
    if (row < min(work.end_panel * kPanelRows, shape.rows))
      static_cast<float*>(out.data)[static_cast<size_t>(work.first + token) * out.stride + row] = sum;
  }
}

template <int Tile, class Input>
struct KernelOf {
  struct Entry {
    void (*kernel)(Product, Input, WarpLayout, GemmOutput);
    int ring_bytes;
    int resident_warps;
  };

  template <class F>
  Entry operator()(F) const {
    return {gemv_kernel<KernelFormat<F>, Tile, Input>, ChunkFeed<KernelFormat<F>, Tile>::kSharedBytes,
            kResidentWarps<KernelFormat<F>, Tile>};
  }
};

template <int Tile, class Input>
void start(const Queue& queue, const Product& product, const Input& input, const GemmOutput& out) {
  static const auto kKernels = AllFormats::table(KernelOf<Tile, Input>{});
  const auto [kernel, ring_bytes, resident_warps] = kKernels[static_cast<size_t>(product.matrix.format)];
  const int matrices = out.kind == GemmOutput::kSwiglu ? 2 : 1;
  const int panels = product.blocks(1) * product.tiles() * product.experts.slices * matrices;
  const int chunks = ceil_div(product.matrix.columns, kChunkColumns);
  // With enough warps to fill the GPU. In a few waves of panels, two to each keep the last wave short.
  const int resident = queue.multiprocessors * resident_warps;
  const int most_splits = lesser(chunks, (panels <= queue.multiprocessors ? kMostWarps : kMostWarps / 2) / matrices);
  int shift = panels > resident && panels <= 8 * resident && chunks >= 16 ? 1 : 0;
  while (2 << shift <= most_splits && panels << (shift + 1) <= resident) ++shift;
  const int warps = greater(matrices << shift, panels > resident ? 4 : 8);
  const WarpLayout layout{shift, warps / matrices >> shift};
  launch("a GEMV", kernel, queue, dim3(product.blocks(layout.panels), product.tiles(), product.experts.slices),
         warps * kWarp, warps * greater<int>(ring_bytes, sizeof(float) * Tile * (kPanelRows + 4)), product, input,
         layout, out);
}

}  // namespace

void gemv(const Queue& queue, const Product& product, const LinearInput& input, const GemmOutput& out) {
  require(vectorizable(input), "rows of a product are aligned");
  start<kPairTile>(queue, product, input, out);
}

void gemv(const Queue& queue, const Product& product, RoundedRows x, const GemmOutput& out) {
  (product.tile_tokens == kNarrowTile       ? start<kNarrowTile, RoundedRows>
   : product.tile_tokens == 2 * kNarrowTile ? start<2 * kNarrowTile, RoundedRows>
                                            : start<kShortTile, RoundedRows>)(queue, product, x, out);
}

}  // namespace tandem::cuda
