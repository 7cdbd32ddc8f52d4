// Prompts' products with AVX512-BF16, which AMD's cores since Zen 4 run at twice the rate of FP32. Activations are
// rounded to BF16, as on AMX. Formats with integer codes stay with VNNI, which is faster still.

#include "backend/cpu/bf16_attention.h"
#include "backend/cpu/bf16_weights.h"
#include "backend/cpu/prefetch.h"

namespace tandem::cpu {
namespace {

// In each lane, sums += left's pair . right's pair.
TANDEM_INLINE __m512 add_pairs(__m512 sums, __m512i left, __m512i right) {
  return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(left), reinterpret_cast<__m512bh>(right));
}

TANDEM_INLINE __m512i splat_pair(const void* pair) { return _mm512_set1_epi32(load_as<int32_t>(pair)); }

struct VectorProducts {
  static constexpr int kRows = QueryBlock::kRows;
  // The sums that stay in registers: three vectors of rows for each of eight lines.
  static constexpr int kStrip = 3;
  static constexpr int kLines = 8;

  static void begin() {}
  static void end() {}

  template <bool Adds>
  static void multiply_32(const Bf16* left, size_t stride, const uint32_t (*right)[kRows], int inputs,
                          float (*out)[kRows], int rows) {
    for (int row = 0; row < rows; row += kStrip * 16) {
      for (int line = 0; line < 32; line += kLines) {
        const auto place = [&](int cell) { return &out[line + cell / kStrip][row + cell % kStrip * 16]; };
        __m512 sums[kLines * kStrip];
#pragma GCC unroll 24
        for (int cell = 0; cell < kLines * kStrip; ++cell) sums[cell] = Adds ? _mm512_load_ps(place(cell)) : __m512{};
        for (int i = 0; i < inputs; i += 2) {
#pragma GCC unroll 24
          for (int cell = 0; cell < kLines * kStrip; ++cell) {
            sums[cell] = add_pairs(sums[cell], splat_pair(left + (line + cell / kStrip) * stride + i),
                                   _mm512_load_si512(&right[i / 2][row + cell % kStrip * 16]));
          }
        }
#pragma GCC unroll 24
        for (int cell = 0; cell < kLines * kStrip; ++cell) _mm512_store_ps(place(cell), sums[cell]);
      }
    }
  }
};

constexpr int kPairGridTokens = 6;

// Some blocks of a tile's panels that share their scales, in the first-level cache.
struct PairChunk {
  static constexpr int kMostBlocks = 4;

  int first_block;
  int blocks;
  const std::byte* lines[kMostBlocks][kTilePanels];
  __m512 scales[kTilePanels];
  Bf16Block rooms[kMostBlocks][kTilePanels];
};

template <class F>
TANDEM_INLINE void widen_pair_chunk(const Tile& tile, const std::byte* const* panels, PairChunk& chunk) {
  constexpr bool kHasScales = F::kTrailer != Trailer::kNone;
  const size_t scale_offset = F::trailing_scale_offset(tile.shape, chunk.first_block);
  chunk.blocks = 0;
  for (int block = chunk.first_block; block < tile.blocks && chunk.blocks < PairChunk::kMostBlocks; ++block) {
    if (kHasScales && F::trailing_scale_offset(tile.shape, block) != scale_offset) break;
    for (int p = 0; p < kTilePanels; ++p) {
      chunk.lines[chunk.blocks][p] =
          static_cast<const std::byte*>(widen_block<F>(panels[p], block, chunk.rooms[chunk.blocks][p]));
    }
    ++chunk.blocks;
  }
  for (int p = 0; p < kTilePanels; ++p) {
    const std::byte* scales = panels[p] + scale_offset;
    chunk.scales[p] = F::kTrailer == Trailer::kRowScales ? load_as<__m512>(scales)
                                                         : _mm512_set1_ps(kHasScales ? load_as<float>(scales) : 1);
  }
}

// For up to `Tokens` tokens. Calls between(block) on the way.
template <int Tokens, class Between>
TANDEM_INLINE void add_pair_grid(const PairChunk& chunk, const std::byte* const* inputs, int tokens,
                                 float (*sums)[kTileRows], Between between) {
  if constexpr (Tokens > 1) {
    if (tokens < Tokens) return add_pair_grid<Tokens - 1>(chunk, inputs, tokens, sums, between);
  }
  __m512 grid[Tokens * kTilePanels] = {};
  for (int index = 0; index < chunk.blocks; ++index) {
    between(chunk.first_block + index);
    const std::array x = inputs_at<uint32_t, Tokens>(inputs, (chunk.first_block + index) * kBlockPairs);
#pragma GCC unroll 4
    for (int pair = 0; pair < kBlockPairs; ++pair) {
#pragma GCC unroll 24
      for (int cell = 0; cell < Tokens * kTilePanels; ++cell) {
        grid[cell] = add_pairs(grid[cell], line_of(chunk.lines[index][cell % kTilePanels], pair),
                               splat_pair(x[cell / kTilePanels] + pair));
      }
    }
  }
#pragma GCC unroll 24
  for (int cell = 0; cell < Tokens * kTilePanels; ++cell) {
    float* place = sums[cell / kTilePanels] + cell % kTilePanels * kPanelRows;
    _mm512_store_ps(place, _mm512_load_ps(place) + grid[cell] * chunk.scales[cell % kTilePanels]);
  }
}

// Tokens are shared evenly between the grids, as a small one would wait on its own additions.
template <class F>
__attribute__((flatten)) void multiply_pairs(const Tile& tile, TileSums& sums) {
  memset(&sums, 0, tile.tokens * sizeof sums.of[0]);
  Prefetch<F, CacheLevel::kSecond>::trailers(tile);
  const std::byte* panels[kTilePanels];
  for (int p = 0; p < kTilePanels; ++p) panels[p] = tile.panels[lesser(p, tile.panel_count - 1)];
  const int grids = ceil_div(tile.tokens, kPairGridTokens);
  PairChunk chunk;
  for (chunk.first_block = 0; chunk.first_block < tile.blocks; chunk.first_block += chunk.blocks) {
    widen_pair_chunk<F>(tile, panels, chunk);
    for (int grid = 0, token = 0; grid < grids; ++grid) {
      const int tokens = (tile.tokens - token) / (grids - grid);
      add_pair_grid<kPairGridTokens>(chunk, tile.inputs + token, tokens, sums.of + token, [&](int block) {
        for (int p = grid; p < kTilePanels; p += grids)
          Prefetch<F, CacheLevel::kSecond>(tile, panels[p], block).all_lines();
      });
      token += tokens;
    }
  }
}

double burst_pairs() {
  constexpr int kRounds = 1 << 18;
  constexpr int kChains = 16;
  __m512 sums[kChains] = {};
  __m512i operand{};
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 16
    for (__m512& sum : sums) {
      asm volatile("" : "+v"(operand));
      sum = add_pairs(sum, operand, operand);
      asm volatile("" : "+v"(sum));
    }
  }
  return 2.0 * kRounds * kChains * kBlockColumns;
}

template <class F>
constexpr FormatKernels pair_kernels_of(F format) {
  if constexpr (F::kIsFloat && requires(Bf16Block room) { widen(format, nullptr, 0, room); }) {
    return {kLineBytes, kEncodePairsFor<F>, multiply_pairs<F>, burst_pairs};
  } else {
    return {};
  }
}

}  // namespace

constexpr FormatTable kAvx512Bf16Formats = AllFormats::table([](auto format) { return pair_kernels_of(format); });
constexpr QueryBlockKernels kAvx512Bf16QueryBlock{.score = Bf16Attention<VectorProducts>::score,
                                                  .mix = Bf16Attention<VectorProducts>::mix};

}  // namespace tandem::cpu
