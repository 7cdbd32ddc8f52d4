#include <cstdlib>
#include "backend/cuda/gemm/work.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMostSplits = 16;
constexpr int kUsualWarps = 8;
constexpr size_t kMostPairBytes = size_t{64} << 10;

// How many warps a multiprocessor has registers for. The fewer bytes a chunk has, the more must be in flight.
template <class F, int Tile>
constexpr int kResidentWarps =
    Tile == kShortTile || OneOf<F, Bf16Format, F16Format, F32Format, Fp8RowsFormat, Int8RowsFormat, Q80Format> ? 16
    : std::same_as<F, Mxfp4Format> ? 32 : 24;

// Adds one chunk of columns to a warp's sums. The mma's 16 rows are the panel's, and its eight columns are an octet of
// tokens. `x` has this lane's token of each octet, at the chunk.
template <class F, int Octets>
__device__ __forceinline__ void add_chunk(const Chunk<F>& weights, const ChunkPlace& at,
                                          const uint4* const (&x)[Octets], int tokens, float (&sums)[Octets][4]) {
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) {
    uint4 inputs[Octets];
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet)
      inputs[octet] = at.has_block(i) && 8 * octet < tokens ? x[octet][4 * at.block(i)] : uint4{};
    const Codes<F> codes = weights.codes(at, i);
    const Scales<F> scales = weights.scales(at, i);
#pragma unroll
    for (int octet = 0; octet < Octets; ++octet)
      add_scaled(sums[octet], multiply(codes, inputs[octet]), sum_inputs<F>(inputs[octet]), scales);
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

// A block rounds one row of its input into shared memory, with zeros up to a whole chunk. Returns this thread's part of
// the row's sum of squares.
template <bool Plain>
__device__ __forceinline__ float stage_row(const LinearInput& input, int row, int first_column, int columns,
                                           Bf16* staged) {
  constexpr int kAtOnce = Plain ? 4 : 2;
  const Prologue prologue = Plain ? Prologue::kNone : input.prologue;
  const int padded = round_up(columns, kChunkColumns);
  float squares = 0;
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first < padded; first += 4 * kAtOnce * blockDim.x) {
    InputQuad quads[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + 4 * i * blockDim.x;
      quads[i] = {input, !Plain, row, first_column + column, column < columns};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int column = first + 4 * i * blockDim.x;
      if (column >= padded) break;
      squares += dot(quads[i].x, quads[i].x);
      const float4 x = quads[i].after(prologue, input.constant);
      *reinterpret_cast<uint2*>(staged + RoundedRows::place_of(column)) = {pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)};
    }
  }
  return squares;
}

// GEMV, and GEMM for tiles of up to 32 tokens, which are bound by reading the weights. Each 1 << `split_shift` warps
// take one panel of 16 rows. They split its columns in chunks, and add up their sums in shared memory. Each warp loads
// its next chunk while it multiplies one.
//
// The first loads start before the previous kernel has ended, except where that kernel says which experts are picked.
template <class F, int Tile, class Input>
__global__ void __launch_bounds__(kResidentWarps<F, Tile>* kWarp)
    gemv_kernel(const __grid_constant__ Product product, const __grid_constant__ Input input, int split_shift,
                Rows out) {
  constexpr bool kPair = Tile == kPairTile;
  constexpr int kOctets = ceil_div(Tile, 8);
  extern __shared__ uint4 shared[];
  __shared__ float partial[kMostSplits][Tile][kPanelRows];
  __shared__ float squares[kPairTile][kMostSplits];
  const bool starts_early = product.is_dense() || product.experts.first == kDown;
  if (!starts_early) await_earlier_kernels();
  const int warps = blockDim.x / kWarp;
  const int splits = 1 << split_shift;
  const Work work(product, warps >> split_shift, blockIdx);
  if (work.count == 0) return starts_early ? await_earlier_kernels() : void();
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const Matrix& shape = product.matrix;
  const std::byte* panel = work.panel(product, work.first_panel + (warp_index() >> split_shift), work.weights);
  const int first_chunk = warp_index() & (splits - 1);
  Chunk<F> even;
  Chunk<F> odd;
  const auto place = [&](int chunk) { return ChunkPlace{shape, panel, chunk}; };
  load(even, place(first_chunk));
  load(odd, place(first_chunk + splits));
  if (starts_early) await_earlier_kernels();

  // Lanes beyond the last token repeat it, and their sums are dropped.
  const uint4* x[kOctets];
  if constexpr (kPair) {
    const int pieces = round_up(shape.columns, kChunkColumns) / 8;
#pragma unroll 1
    for (int token = 0; token < work.count; ++token) {
      const int row = work.input_row(product, token);
      auto* staged = reinterpret_cast<Bf16*>(shared + token * pieces);
      float sum = input.prologue == Prologue::kNone ? stage_row<true>(input, row, work.x_column, shape.columns, staged)
                                                    : stage_row<false>(input, row, work.x_column, shape.columns, staged);
      if (input.prologue != Prologue::kRmsNorm) continue;
      sum = warp_reduce(sum, Sum{});
      if (lane_index() == 0) squares[token][warp_index()] = sum;
    }
    __syncthreads();
    x[0] = shared + min(g % 2, work.count - 1) * pieces + lane_index() / 8 * 4 + t;
  } else {
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int row = work.input_row(product, min(8 * octet + g, work.count - 1));
      x[octet] = reinterpret_cast<const uint4*>(input.row(row) + work.x_column) + t;
    }
  }
  float sums[kOctets][4] = {};
  const auto take_turn = [&](Chunk<F>& weights, int chunk) {
    if (chunk * kChunkColumns >= shape.columns) return false;
    if constexpr (kPair) {
      add_chunk_of_pair<F>(weights, place(chunk), x[0][chunk * kChunkColumns / 8], sums[0]);
    } else {
      add_chunk<F>(weights, place(chunk), x, work.count, sums);
    }
    load(weights, place(chunk + 2 * splits));
    return true;
  };
  for (int chunk = first_chunk; take_turn(even, chunk) && take_turn(odd, chunk + splits);) chunk += 2 * splits;

#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i) {
    const float sum = kPair ? warp_reduce<4>(sums[0][i], Sum{}) : sums[i / 4][i % 4];
    if (!kPair || t == 0) partial[warp_index()][i / 4 * 8 + 2 * t + i % 2][2 * g + i % 4 / 2] = sum;
  }
  __syncthreads();
  const int block_rows = (warps >> split_shift) * kPanelRows;
#pragma unroll 1
  for (int cell = threadIdx.x; cell < work.count * block_rows; cell += blockDim.x) {
    const int token = cell >> (__ffs(block_rows) - 1);
    const int own_row = cell & (block_rows - 1);
    float sum = 0;
#pragma unroll 2
    for (int split = 0; split < splits; ++split)
      sum += partial[(own_row / kPanelRows << split_shift) + split][token][own_row % kPanelRows];
    if constexpr (kPair) {
      if (input.prologue == Prologue::kRmsNorm) {
        float total = 0;
#pragma unroll 2
        for (int warp = 0; warp < warps; ++warp) total += squares[token][warp];
        sum *= rsqrtf(__fdividef(total, shape.columns) + input.constant);
      }
    }
    const int row = work.first_panel * kPanelRows + own_row;
    if (row < min(work.end_panel * kPanelRows, shape.rows)) out.row(work.first + token)[work.out_column + row] = sum;
  }
}

template <int Tile, class Input>
struct KernelOf {
  struct Entry {
    void (*kernel)(Product, Input, int, Rows);
    int resident_warps;
  };

  template <class F>
  Entry operator()(F) const {
    return {gemv_kernel<KernelFormat<F>, Tile, Input>, kResidentWarps<KernelFormat<F>, Tile>};
  }
};

template <int Tile, class Input>
void start(const Queue& queue, const Product& product, const Input& input, size_t shared_bytes, Rows out) {
  static const auto kKernels = AllFormats::table(KernelOf<Tile, Input>{});
  const auto [kernel, resident_warps] = kKernels[static_cast<size_t>(product.matrix.format)];
  const int layers = product.experts.slices * product.experts.projections;
  const int panels = product.blocks(1) * product.tiles() * layers;
  const int chunks = ceil_div(product.matrix.columns, kChunkColumns);
  // As many warps to a panel as the GPU holds at once. With many panels, two keep the last wave short.
  static const int knob = getenv("K1") ? atoi(getenv("K1")) : 100;
  static const int knob2 = getenv("K2") ? atoi(getenv("K2")) : kUsualWarps;
  const int resident = queue.multiprocessors * resident_warps * knob / 100;
  int shift = panels > resident && chunks >= 16 ? 1 : 0;
  while (2 << shift <= lesser(chunks, kMostSplits) && panels << (shift + 1) <= resident) ++shift;
  const int warps = greater(1 << shift, knob2);
  launch("a GEMV", kernel, queue, dim3(product.blocks(warps >> shift), product.tiles(), layers), warps * kWarp,
         shared_bytes, product, input, shift, out);
}

size_t pair_bytes(const Matrix& matrix, int tokens) {
  return sizeof(Bf16) * tokens * round_up(matrix.columns, kChunkColumns);
}

}  // namespace

bool fits_pair_tile(const Matrix& matrix, int tokens) {
  return tokens <= kPairTile && pair_bytes(matrix, tokens) <= kMostPairBytes;
}

void gemv(const Queue& queue, const Product& product, const LinearInput& input, Rows out) {
  require(vectorizable(input), "rows of a product are aligned");
  const int tokens = product.experts.picks != nullptr ? 1 : lesser(product.tokens, kPairTile);
  start<kPairTile>(queue, product, input, pair_bytes(product.matrix, tokens), out);
}

void gemv(const Queue& queue, const Product& product, RoundedRows x, Rows out) {
  (product.tile_tokens == kNarrowTile ? start<kNarrowTile, RoundedRows>
                                      : start<kShortTile, RoundedRows>)(queue, product, x, 0, out);
}

}  // namespace tandem::cuda
