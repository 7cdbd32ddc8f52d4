// The GEMM for FP8 and FP4 weights and many tokens. Unlike gemm_kernel, it scales no sums within a chunk, its loop has
// no branch, and weights come by way of shared memory. So the compiler can hide all other work behind the products.

#include "backend/cuda/gemm/tile.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = kMostWarps * kWarp;
constexpr int kPassTokens = kThreads / 8;  // that the block copies at once
constexpr int kPasses = kWideTile / kPassTokens;
constexpr int kStagePieces = kWideTile * kPieces;

// Codes times their blocks' own scales are exact in BF16.
template <class F>
struct FoldedChunk : Chunk<F> {
  __device__ __forceinline__ Codes<F> folded(const ChunkPlace& at, int i) const {
    Codes<F> codes = this->codes(at, i);
    this->fold_scales(i, codes);
    return codes;
  }
  [[nodiscard]] __device__ __forceinline__ float unit(int row) const {
    return F::kTrailer == Trailer::kNone ? 1 : this->row_scale(row);
  }
};

// An FP8 chunk's scale is a power of two, which goes into its codes exactly, times a rest. The sums are kept in units
// of the latest rest. Where the scales are powers of two, as DeepSeek's are, that unit never changes.
template <>
struct FoldedChunk<Fp8Format> : Chunk<Fp8Format> {
  uint32_t factor = 0;
  float rest = 1;

  // Before a chunk's codes. Returns what the sums so far must be multiplied by.
  __device__ __forceinline__ float change_unit() {
    constexpr uint32_t kBias = 127;
    constexpr uint32_t kMostFolded = kBias + 7;  // so that the factor is finite
    const float scale = row_scale(0);
    const uint32_t exponent = min(__float_as_uint(scale) >> 23 & 0xff, kMostFolded);
    factor = exponent == 0 ? 0 : kE4m3Factor + (exponent - kBias) * 0x00800080U;
    const float old_rest = rest;
    if (exponent != 0) rest = scale * __uint_as_float((2 * kBias - exponent) << 23);
    return old_rest == rest ? 1 : __fdividef(old_rest, rest);
  }
  __device__ __forceinline__ Codes<Fp8Format> folded(const ChunkPlace& /*at*/, int i) const {
    const auto widen = [&](const uint32_t(&words)[kWords]) {
      return join(widen_e4m3(words[0], factor), widen_e4m3(words[1], factor));
    };
    return {{{widen(words_[i][0])}, {widen(words_[i][1])}}};
  }
  [[nodiscard]] __device__ __forceinline__ float unit(int /*row*/) const { return rest; }
};

// A thread's part in bringing chunks to shared memory. The tokens have two stages there. Each warp has one for its
// weights, which it empties into registers at a chunk's start.
template <class F>
struct Stager {
  const std::byte* panels[kWarpPanels];
  const uint4* x;
  uint32_t token_starts[kPasses];  // in pieces
  uint4* inputs;
  std::byte* weights;

  __device__ __forceinline__ void copy_weights(int chunk, int p) const {
    const std::byte* source = panels[p] + (chunk * kChunkBytes<F> + 16 * lane_index());
#pragma unroll
    for (int start = 0; start < kChunkBytes<F>; start += 16 * kWarp) {
      if (start + 16 * kWarp <= kChunkBytes<F> || start + 16 * lane_index() < kChunkBytes<F>)
        copy_async(weights + p * kChunkBytes<F> + start + 16 * lane_index(), source + start, true);
    }
  }
  __device__ __forceinline__ void copy_inputs(int chunk, int stage, int pass) const {
    uint4* target = &ChunkInputs{inputs + stage * kStagePieces}.at(threadIdx.x / 8, threadIdx.x % 8);
    const uint4* source = x + (token_starts[pass] + chunk * kPieces);
    copy_async(target + pass * kPassTokens * kPieces, source, true);
    copy_async(target + pass * kPassTokens * kPieces + 8, source + 8, true);
  }
};

template <class F, int Octets>
__device__ __forceinline__ void add_chunks(const Matrix& matrix, const Stager<F>& stager,
                                           FoldedChunk<F> (&weights)[kWarpPanels], Accumulators<kWideTile / 8>& sums) {
  const int chunks = matrix.columns / kChunkColumns;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const int next = min(chunk + 1, chunks - 1);
    if constexpr (std::same_as<F, Fp8Format>) {
      const float ratios[] = {weights[0].change_unit(), weights[1].change_unit()};
#pragma unroll
      for (int p = 0; p < kWarpPanels; ++p) weights[p].load_trailing({matrix, stager.panels[p], next}, 0);
      if (ratios[0] != 1 || ratios[1] != 1) {
#pragma unroll
        for (int i = 0; i < kWarpPanels * Octets * 4; ++i)
          sums[i / 4 / Octets][i / 4 % Octets][i % 4] *= ratios[i / 4 / Octets];
      }
    }
    await_copies();
    __syncwarp();
#pragma unroll
    for (int p = 0; p < kWarpPanels; ++p) weights[p].read_copy(stager.weights + p * kChunkBytes<F>);
    const ChunkInputs inputs{stager.inputs + chunk % 2 * kStagePieces};
#pragma unroll
    for (int block = 0; block < kChunkBlocks; ++block) {
      const ChunkPlace at{matrix, nullptr, chunk};
      const Codes<F> codes[] = {weights[0].folded(at, block), weights[1].folded(at, block)};
      if (block == 0) __syncthreads();
#pragma unroll
      for (int octet = 0; octet < Octets; ++octet) {
        const uint4 x = inputs.operand(octet, block);
        // The next chunk's copies are spread among the first products.
        const int turn = block * Octets + octet;
        if (turn == 1 || turn == 3) stager.copy_weights(next, turn / 2);
        if (turn % 2 == 0 && turn >= 4 && (turn - 4) / 2 * kPassTokens < 8 * Octets)
          stager.copy_inputs(next, (chunk + 1) % 2, (turn - 4) / 2);
#pragma unroll
        for (int p = 0; p < kWarpPanels; ++p) mma32(sums[p][octet], codes[p].rows[0][0], codes[p].rows[1][0], x);
      }
    }
  }
}

// The grid and the blocks' work are as for gemm_kernel.
template <class F>
__global__ void __launch_bounds__(kThreads, 1)
    staged_gemm_kernel(const __grid_constant__ Product product, RoundedRows x, const __grid_constant__ GemmOutput out) {
  extern __shared__ uint4 shared[];
  await_earlier_kernels();
  const bool gated = out.kind == GemmOutput::kSwiglu;
  const int own_panels = gated ? 1 : kWarpPanels;
  const Work work(product, own_panels * kMostWarps, place_of_block(product));
  if (work.count == 0) return;
  const int first_panel = work.first_panel + warp_index() * own_panels;
  Stager<F> stager{
      {work.panel(product, first_panel, work.weights),
       gated ? work.panel(product, first_panel, work.up_weights) : work.panel(product, first_panel + 1, work.weights)},
      reinterpret_cast<const uint4*>(x.data),
      {},
      shared,
      reinterpret_cast<std::byte*>(shared + 2 * kStagePieces) + warp_index() * kWarpPanels * kChunkBytes<F>};
  FoldedChunk<F> weights[kWarpPanels];
#pragma unroll
  for (int p = 0; p < kWarpPanels; ++p) {
    stager.copy_weights(0, p);
    if (F::kTrailer != Trailer::kNone) weights[p].load_trailing({product.matrix, stager.panels[p], 0}, 0);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int token = min(pass * kPassTokens + threadIdx.x / 8, work.count - 1);
    stager.token_starts[pass] = work.input_row(product, token) * (x.stride / 8) + work.x_column / 8 + threadIdx.x % 8;
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) stager.copy_inputs(0, 0, pass);

  Accumulators<kWideTile / 8> sums = {};
  if (work.count > 112) {
    add_chunks<F, 16>(product.matrix, stager, weights, sums);
  } else if (work.count > 96) {
    add_chunks<F, 14>(product.matrix, stager, weights, sums);
  } else if (work.count > 64) {
    add_chunks<F, 12>(product.matrix, stager, weights, sums);
  } else if (work.count > 32) {
    add_chunks<F, 8>(product.matrix, stager, weights, sums);
  } else {
    add_chunks<F, 4>(product.matrix, stager, weights, sums);
  }
  await_copies();
#pragma unroll
  for (int i = 0; i < kWarpPanels * kWideTile / 2; ++i)
    sums[i % 2][i / 8][i / 2 % 4] *= weights[i % 2].unit(i / 2 % 4 / 2);
  write_sums(sums, work, product.matrix.rows, first_panel, out);
}

template <class F>
void start(const Queue& queue, dim3 grid, const Product& product, RoundedRows x, const GemmOutput& out) {
  launch("a GEMM", staged_gemm_kernel<F>, queue, grid, kThreads,
         2 * kStagePieces * sizeof(uint4) + kMostWarps * kWarpPanels * kChunkBytes<F>, product, x, out);
}

}  // namespace

bool suits_staging(const Matrix& matrix) {
  const Format format = matrix.format;
  return matrix.columns % kChunkColumns == 0 &&
         (format == Format::kFp8 || format == Format::kMxfp8 || format == Format::kMxfp4 || format == Format::kNvfp4);
}

void staged_gemm(const Queue& queue, dim3 grid, const Product& product, RoundedRows x, const GemmOutput& out) {
  const Format format = product.matrix.format;
  (format == Format::kFp8     ? start<Fp8Format>
   : format == Format::kMxfp8 ? start<Mxfp8Format>
   : format == Format::kMxfp4 ? start<Mxfp4Format>
                              : start<Nvfp4Format>)(queue, grid, product, x, out);
}

}  // namespace tandem::cuda
