#pragma once

// Products of float weights, and the table of kernels, written once for any `Isa`. Weights go from memory straight into
// the sums, except for many tokens: then a few blocks are widened into the first-level cache, for a grid of strips by
// tokens.

#include "backend/cpu/opaque.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/simd_attention.h"
#include "backend/cpu/simd_formats.h"
#include "backend/cpu/simd_integer_gemm.h"
#include "backend/cpu/simd_vectors.h"

namespace tandem::cpu {

// Multiplies a Tile of float weights, and builds the table of all kernels for `Isa`. It has no state.
template <class Isa>
struct SimdProducts {
  using Vectors = SimdVectors<Isa>;
  using Formats = SimdFormats<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kPanelStrips = kPanelRows / kLanes;

  TANDEM_INLINE static void add_to(float* sums, Floats value) { Vectors::store(sums, Vectors::load(sums) + value); }

  // ---- Straight from memory

  template <int Tokens, class F>
  TANDEM_INLINE static void add_block(F format, const Tile& tile, const std::byte* panel, int block, float* sums) {
    constexpr int kCells = Tokens * kPanelStrips;
    constexpr int kChains = ceil_div(4, kCells);  // parts of a sum that need not wait for each other
    const Prefetch<F, CacheLevel::kFirst> prefetch(tile, panel, block);
    const std::byte* lines = opaque(panel + F::codes_offset(block));
    const std::array x = inputs_at<float, Tokens>(tile.inputs, block * kBlockColumns);
    Floats grid[kCells][kChains] = {};
#pragma GCC unroll 16
    for (int line = 0; line < F::kBlockWords; ++line) {
      prefetch.line(line);
      Formats::widen_line(format, lines, line, [&](int column, int strip, Floats weights) {
#pragma GCC unroll 4
        for (int token = 0; token < Tokens; ++token) {
          Floats& sum = grid[token * kPanelStrips + strip][column % kChains];
          sum += weights * x[token][column];
          Vectors::keep_in_register(sum);
        }
      });
    }
#pragma GCC unroll 8
    for (int cell = 0; cell < kCells; ++cell) {
#pragma GCC unroll 4
      for (int chain = 1; chain < kChains; ++chain) grid[cell][0] += grid[cell][chain];
      add_to(sums + cell / kPanelStrips * kTileRows + cell % kPanelStrips * kLanes,
             grid[cell][0] * Formats::template scale<F>(tile, panel, block, cell % kPanelStrips));
    }
  }

  // The tile is a copy, which the compiler knows that no store changes.
  template <class F, int Tokens>
  __attribute__((flatten, noinline)) static void multiply_straight(const Tile& original, TileSums& sums) {
    const Tile tile = original;
    for (int block = 0; block < tile.blocks; ++block) {
      for (int index = 0; index < tile.panel_count; ++index) {
        add_block<Tokens>(F{}, tile, tile.panels[index], block, &sums.of[0][index * kPanelRows]);
      }
    }
  }

  // ---- Through the first-level cache

  static constexpr int kGridStrips = Isa::kGridStrips;
  static constexpr int kGridPanels = kGridStrips / kPanelStrips;
  static constexpr int kGridTokens = 6;
  static constexpr int kChunkBlocks = 4;

  struct Chunk {
    int first_block;
    int end_block;
    const std::byte* panels[kGridPanels];
    Floats weights[kChunkBlocks][kBlockColumns][kGridStrips];
  };

  template <class F>
  TANDEM_INLINE static void widen_chunk(const Tile& tile, Chunk& chunk) {
    for (int block = chunk.first_block; block < chunk.end_block; ++block) {
      for (int index = 0; index < kGridPanels; ++index) {
        const std::byte* lines = opaque(chunk.panels[index] + F::codes_offset(block));
        const Floats scales[2] = {Formats::template scale<F>(tile, chunk.panels[index], block, 0),
                                  Formats::template scale<F>(tile, chunk.panels[index], block, kPanelStrips - 1)};
#pragma GCC unroll 4
        for (int line = 0; line < F::kBlockWords; ++line) {
          Formats::widen_line(F{}, lines, line, [&](int column, int strip, Floats weights) {
            chunk.weights[block - chunk.first_block][column][index * kPanelStrips + strip] = weights * scales[strip];
          });
        }
      }
    }
  }

  // For three to `Tokens` tokens. Calls between(block) on the way.
  template <int Tokens, class Between>
  TANDEM_INLINE static void add_grid(const Chunk& chunk, const std::byte* const* inputs, int tokens, float* sums,
                                     Between between) {
    if constexpr (Tokens > 3) {
      if (tokens < Tokens) return add_grid<Tokens - 1>(chunk, inputs, tokens, sums, between);
    }
    Floats grid[kGridStrips * Tokens] = {};
    for (int block = chunk.first_block; block < chunk.end_block; ++block) {
      between(block);
      const std::array x = inputs_at<float, Tokens>(inputs, block * kBlockColumns);
      const Floats(*weights)[kGridStrips] = chunk.weights[block - chunk.first_block];
#pragma GCC unroll 8
      for (size_t column = 0; column < kBlockColumns; ++column) {
#pragma GCC unroll 32
        for (int cell = 0; cell < kGridStrips * Tokens; ++cell) {
          grid[cell] += weights[column][cell % kGridStrips] * x[cell / kGridStrips][column];
        }
      }
    }
#pragma GCC unroll 32
    for (int cell = 0; cell < kGridStrips * Tokens; ++cell) {
      add_to(sums + cell / kGridStrips * kTileRows + cell % kGridStrips * kLanes, grid[cell]);
    }
  }

  // Tokens are shared evenly between the grids, as a small one would wait on its own additions.
  template <class F>
  __attribute__((flatten, noinline)) static void multiply_widened(const Tile& tile, TileSums& sums) {
    const int grids = ceil_div(tile.tokens, kGridTokens);
    const int least_tokens = tile.tokens / grids;
    const int larger_grids = tile.tokens % grids;
    Chunk chunk;
    for (int first_block = 0; first_block < tile.blocks; first_block += kChunkBlocks) {
      chunk.first_block = first_block;
      chunk.end_block = lesser(first_block + kChunkBlocks, tile.blocks);
      for (int first_panel = 0; first_panel < tile.panel_count; first_panel += kGridPanels) {
        for (int i = 0; i < kGridPanels; ++i)
          chunk.panels[i] = tile.panels[lesser(first_panel + i, tile.panel_count - 1)];
        widen_chunk<F>(tile, chunk);
        for (int grid = 0, token = 0; grid < grids; ++grid) {
          const int tokens = least_tokens + (grid < larger_grids ? 1 : 0);
          add_grid<kGridTokens>(chunk, tile.inputs + token, tokens, &sums.of[token][first_panel * kPanelRows],
                                [&](int block) {
                                  for (int i = grid; i < kGridPanels; i += grids)
                                    Prefetch<F, CacheLevel::kSecond>(tile, chunk.panels[i], block).all_lines();
                                });
          token += tokens;
        }
      }
    }
  }

  // ---- The table

  template <class F>
  static void multiply(const Tile& tile, TileSums& sums) {
    memset(&sums, 0, tile.tokens * sizeof sums.of[0]);
    Prefetch<F, CacheLevel::kSecond>::trailers(tile);
    if constexpr (F::kIsFloat) {
      if (tile.tokens == 1) return multiply_straight<F, 1>(tile, sums);
      if (tile.tokens == 2) return multiply_straight<F, 2>(tile, sums);
      if constexpr (Formats::template kIsE4m3<F> || std::same_as<F, Bf16Format>) {
        if (tile.tokens == 3) return multiply_straight<F, 3>(tile, sums);
        if (tile.tokens == 4) return multiply_straight<F, 4>(tile, sums);
      }
      multiply_widened<F>(tile, sums);
    } else {
      IntegerProducts<Isa, F>::multiply(tile, sums);
    }
  }

  template <class Vector, class Step>
  TANDEM_INLINE static double burst(int products_per_lane, Step step) {
    constexpr int kRounds = 1 << 18;
    constexpr int kChains = 12;
    Vector sums[kChains] = {};
    Vector operand{};
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Vector& sum : sums) {
        asm volatile("" : "+x"(operand));
        sum = step(sum, operand);
        asm volatile("" : "+x"(sum));
      }
    }
    return 2.0 * kRounds * kChains * kLanes * products_per_lane;
  }
  static double burst_floats() {
    return burst<Floats>(1, [](Floats sum, Floats x) { return sum + x * x; });
  }
  static double burst_bytes() {
    return burst<Ints>(4, [](Ints sum, Ints x) {
      return Isa::template add_products<true, 0>(sum, reinterpret_cast<typename Isa::Words>(x), x);
    });
  }

  template <class F>
  static constexpr FormatKernels kernels_of(F /*format*/) {
    if constexpr (F::kIsFloat) {
      return {kBlockColumns * sizeof(float), Formats::template encode_floats<F>, multiply<F>, burst_floats};
    } else {
      return {sizeof(ByteBlock), Formats::template encode_for_integers<F>, multiply<F>, burst_bytes};
    }
  }

  static constexpr Kernels table(const char* name) {
    return {name,
            AllFormats::table([](auto format) { return kernels_of(format); }),
            Vectors::dot,
            Vectors::swiglu,
            Vectors::add_scaled,
            Vectors::widen_entry,
            Vectors::score_keys,
            Vectors::mix_values,
            Vectors::exponentiate,
            Vectors::delta_step,
            Vectors::read_memory,
            {SimdAttention<Isa>::score, SimdAttention<Isa>::soften, SimdAttention<Isa>::mix}};
  }
};

}  // namespace tandem::cpu
