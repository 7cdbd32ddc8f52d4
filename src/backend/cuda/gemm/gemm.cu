#include "backend/cuda/gemm/tile.cuh"

namespace tandem::cuda {
namespace {

constexpr int kRunTokens = kShortTile;  // a tile is computed in runs of this many, and skips those that it lacks

template <class F>
using GemmChunk = std::conditional_t<std::same_as<F, Q4KFormat>, HeldQ4KChunk, Chunk<F>>;

template <int Octets, class Body>
__device__ __forceinline__ void for_each_octet(int tokens, const Body& body) {
#pragma unroll
  for (int run = 0; run < 8 * Octets; run += kRunTokens) {
    if (run > 0 && run >= tokens) break;
#pragma unroll
    for (int octet = run / 8; octet < (run + kRunTokens) / 8; ++octet) body(octet);
  }
}

// The sums of each group of a chunk's inputs, which a format's offsets are multiplied by. All warps need them, so each
// makes a part.
template <class F>
struct InputSums {
  float2 of_pair[kChunkBlocks][F::kGroups][F::kHasOffset ? kWideTile / 2 : 1];

  __device__ __forceinline__ void make(ChunkInputs inputs, int tokens) {
    if constexpr (F::kHasOffset) {
      for (int octet = warp_index(); 8 * octet < tokens; octet += blockDim.x / kWarp) {
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
          const Sums<F> sums = sum_inputs<F>(inputs.operand(octet, block));
#pragma unroll
          for (int group = 0; group < F::kGroups; ++group) {
            if (lane_index() < 4)
              of_pair[block][group][4 * octet + lane_index()] = {sums.of[group][0], sums.of[group][1]};
          }
        }
      }
      __syncthreads();
    }
  }

  __device__ __forceinline__ Sums<F> get(int octet, int block) const {
    Sums<F> sums;
    if constexpr (F::kHasOffset) {
#pragma unroll
      for (int group = 0; group < F::kGroups; ++group) {
        const float2 pair = of_pair[block][group][4 * octet + lane_index() % 4];
        sums.of[group][0] = sums.of[group][2] = pair.x;
        sums.of[group][1] = sums.of[group][3] = pair.y;
      }
    }
    return sums;
  }
};

// Adds the products of one chunk to a warp's sums, and loads each block of the next chunk in place of this one's.
// `place(p, ahead)` locates panel p's.
template <class F, int Octets, class Place>
__device__ __forceinline__ void add_chunk(GemmChunk<F> (&weights)[kWarpPanels], const Place& place, ChunkInputs inputs,
                                          const InputSums<F>& input_sums, int tokens, Accumulators<Octets>& sums) {
  // FP8's scale covers the chunk. Two blocks at a time halve the scaling, and more would not fit in the registers.
  constexpr int kBlocks = std::same_as<F, Fp8Format> ? 2 : 1;
  constexpr bool kUsedAsLoaded = std::same_as<F, Bf16Format>;  // so its registers are free only afterwards
  constexpr bool kHeld = !std::derived_from<GemmChunk<F>, PrefetchedChunk>;
#pragma unroll(kHeld ? kChunkBlocks : 1)
  for (int first = 0; first < kChunkBlocks; first += kBlocks) {
    Codes<F> codes[kWarpPanels][kBlocks];
    Scales<F> scales[kWarpPanels];
#pragma unroll
    for (int p = 0; p < kWarpPanels; ++p) {
      if constexpr (!FoldsScales<F>) scales[p] = weights[p].scales(place(p, 0), first);
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        codes[p][i] = weights[p].codes(place(p, 0), first + i);
        if constexpr (OneOf<F, Mxfp8Format, Mxfp4Format, Nvfp4Format>) weights[p].fold_scales(first + i, codes[p][i]);
        if (!kUsedAsLoaded) weights[p].load_block(place(p, 1), first + i);
      }
      if (first == (kHeld ? kChunkBlocks - kBlocks : 0)) weights[p].load_scales(place(p, 1));
    }
    for_each_octet<Octets>(tokens, [&](int octet) {
      uint4 x[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) x[i] = inputs.operand(octet, first + i);
#pragma unroll
      for (int p = 0; p < kWarpPanels; ++p) {
        if constexpr (kTerms<F> > 1) {
          // Tensor cores truncate their sums, which would lose the small terms beside a large running sum.
          const Sums<F> products = multiply(codes[p][0], x[0]);
#pragma unroll
          for (int i = 0; i < 4 * F::kGroups; ++i) sums[p][octet][i % 4] += products.of[i / 4][i % 4];
        } else if constexpr (FoldsScales<F>) {
          mma32(sums[p][octet], codes[p][0].rows[0][0], codes[p][0].rows[1][0], x[0]);
        } else {
          Sums<F> products;
#pragma unroll
          for (int i = 0; i < kBlocks; ++i) products.add(codes[p][i].rows[0][0], codes[p][i].rows[1][0], x[i]);
          add_scaled(sums[p][octet], products, input_sums.get(octet, first), scales[p]);
        }
      }
    });
#pragma unroll
    for (int p = 0; p < kWarpPanels && kUsedAsLoaded; ++p) weights[p].load_block(place(p, 1), first);
  }
}

// A block computes two panels for each of its warps, over a tile of up to 128 tokens. For SwiGLU those are one panel of
// the gate and the same of the up projection. The tokens are double-buffered in shared memory, as all warps need them.
// Each warp loads its own weights straight into registers, one chunk ahead, and widens them once for the whole tile.
//
// Short tiles are bound by reading the weights. Their sums take few registers, so two blocks fit and hide more latency.
template <class F, int Tile>
__global__ void __launch_bounds__(kMostWarps* kWarp, Tile == kShortTile ? 2 : 1)
    gemm_kernel(const __grid_constant__ Product product, RoundedRows x, const __grid_constant__ GemmOutput out) {
  constexpr int kOctets = Tile / 8;
  extern __shared__ uint4 shared[];
  __shared__ int input_rows[Tile];
  __shared__ InputSums<F> input_sums;
  await_earlier_kernels();
  const bool gated = out.kind == GemmOutput::kSwiglu;
  const int own_panels = gated ? 1 : kWarpPanels;
  const Work work(product, own_panels * blockDim.x / kWarp, place_of_block(product));
  if (work.count == 0) return;
  const int tokens = round_up(work.count, kRunTokens);
  for (int token = threadIdx.x; token < tokens; token += blockDim.x)
    input_rows[token] = work.input_row(product, min(token, work.count - 1));

  const int first_panel = work.first_panel + warp_index() * own_panels;
  const std::byte* panels[kWarpPanels];
  panels[0] = work.panel(product, first_panel, work.weights);
  panels[1] =
      gated ? work.panel(product, first_panel, work.up_weights) : work.panel(product, first_panel + 1, work.weights);
  GemmChunk<F> weights[kWarpPanels];
#pragma unroll
  for (int p = 0; p < kWarpPanels; ++p) load(weights[p], {product.matrix, panels[p], 0});

  const int columns = round_up(product.matrix.columns, kBlockColumns);
  const auto inputs_of = [&](int chunk) { return ChunkInputs{shared + chunk % 2 * product.tile_tokens * kPieces}; };
  const auto fetch_inputs = [&](int chunk) {
    const int piece = threadIdx.x % kPieces;
    const int column = chunk * kChunkColumns + piece * 8;
    const int start = work.x_column + min(column, columns - 8);
#pragma unroll 2
    for (int token = threadIdx.x / kPieces; token < tokens; token += blockDim.x / kPieces)
      copy_async(&inputs_of(chunk).at(token, piece), x.row(input_rows[token]) + start, column < columns);
  };
  __syncthreads();
  fetch_inputs(0);

  Accumulators<kOctets> sums = {};
  const int chunks = ceil_div(columns, kChunkColumns);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    await_copies();
    __syncthreads();
    if (chunk + 1 < chunks) fetch_inputs(chunk + 1);
    input_sums.make(inputs_of(chunk), tokens);
    const auto place = [&](int p, int ahead) { return ChunkPlace{product.matrix, panels[p], chunk + ahead}; };
    add_chunk<F>(weights, place, inputs_of(chunk), input_sums, tokens, sums);
  }

  if constexpr (std::same_as<F, Nvfp4Format>) {
#pragma unroll
    for (int i = 0; i < kWarpPanels * kOctets * 4; ++i)
      sums[i / 4 / kOctets][i / 4 % kOctets][i % 4] *= weights[i / 4 / kOctets].row_scale(i % 4 / 2);
  }
  write_sums(sums, work, product.matrix.rows, first_panel, out);
}

template <int Tile>
struct KernelOf {
  template <class F>
  auto operator()(F) const {
    return gemm_kernel<KernelFormat<F>, Tile>;
  }
};

}  // namespace

void gemm(const Queue& queue, Product product, RoundedRows x, const GemmOutput& out) {
  static const auto kForShortTiles = AllFormats::table(KernelOf<kShortTile>{});
  static const auto kForWideTiles = AllFormats::table(KernelOf<kWideTile>{});
  const Matrix& matrix = product.matrix;
  require(matrix.format != Format::kNvfp4 || matrix.scale_shift == kWholeRowShift, "NVFP4 has one global scale a row");
  const int own_panels = out.kind == GemmOutput::kSwiglu ? 1 : kWarpPanels;
  int warps = product.group_rows > kMostWarps / 2 * own_panels * kPanelRows ? kMostWarps : kMostWarps / 2;
  const auto grid = [&] { return dim3(product.blocks(warps * own_panels), product.tiles(), product.experts.slices); };
  // A small product is cut finer, until it fills the GPU.
  const auto leaves_idle = [&] { return 5 * grid().x * grid().y * grid().z < 4 * queue.multiprocessors; };
  const bool stages = warps == kMostWarps && product.tile_tokens == kWideTile && suits_staging(matrix);
  if (stages && !(product.is_dense() && leaves_idle())) return staged_gemm(queue, grid(), product, x, out);
  if (leaves_idle()) warps = kMostWarps / 2;
  while (product.is_dense() && product.tile_tokens > kRunTokens && leaves_idle()) product.tile_tokens /= 2;
  const auto& kernels = product.tile_tokens <= kShortTile ? kForShortTiles : kForWideTiles;
  launch("a GEMM", kernels[static_cast<size_t>(matrix.format)], queue, grid(), warps * kWarp,
         2 * product.tile_tokens * kChunkColumns * sizeof(Bf16), product, x, out);
}

}  // namespace tandem::cuda
