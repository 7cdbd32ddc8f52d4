#pragma once

// Products of integer weights and 8-bit activations, written once for any `Isa`. Weights go from memory straight into
// the sums. A cell is one strip's sums for one token, and several advance together so that none waits on itself.

#include "backend/cpu/opaque.h"
#include "backend/cpu/prefetch.h"
#include "backend/cpu/simd_formats.h"
#include "backend/cpu/simd_vectors.h"

namespace tandem::cpu {

// Multiplies a Tile of one integer format. Sums are exact integers within a group of columns, and are then scaled and
// added in FP32.
template <class Isa, class F>
class IntegerProducts {
 public:
  // `sums` starts at zero.
  static void multiply(const Tile& tile, TileSums& sums) {
    if (tile.tokens == 1 && tile.panel_count == kTilePanels) return multiply_strips(tile, sums);
    multiply_tokens(tile, sums);
  }

 private:
  using Vectors = SimdVectors<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Strip = typename SimdFormats<Isa>::template Strip<F>;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kQuads = kBlockColumns / 4;

  // Decodes a block as it is used.
  struct PackedBlock {
    Strip for_codes;
    Strip for_scales;

    [[nodiscard]] TANDEM_INLINE auto quad(int i) const { return F::quad(for_codes, i / 4, i % 4); }
    [[nodiscard]] TANDEM_INLINE Floats scale(int group) const { return F::scale(for_scales, group); }
    [[nodiscard]] TANDEM_INLINE Floats offset(int group) const { return F::offset(for_scales, group); }
  };

  // Decodes it once, for many tokens.
  struct DecodedBlock {
    typename Isa::Words quads[kQuads];
    Floats scales[F::kGroups];
    Floats offsets[F::kGroups];

    TANDEM_INLINE explicit DecodedBlock(const Strip& strip) {
#pragma GCC unroll 8
      for (int i = 0; i < kQuads; ++i) quads[i] = F::quad(strip, i / 4, i % 4);
#pragma GCC unroll 2
      for (int group = 0; group < F::kGroups; ++group) {
        scales[group] = F::scale(strip, group);
        if constexpr (F::kHasOffset) offsets[group] = F::offset(strip, group);
      }
    }
    [[nodiscard]] TANDEM_INLINE auto quad(int i) const { return quads[i]; }
    [[nodiscard]] TANDEM_INLINE Floats scale(int group) const { return scales[group]; }
    [[nodiscard]] TANDEM_INLINE Floats offset(int group) const { return offsets[group]; }
  };

  // For one block, sums[cell] += weights(cell) . x(cell). Calls before(quad) on the way.
  template <int Cells, class Weights, class Inputs, class Before>
  TANDEM_INLINE static void add_cells(Weights weights, Inputs x, Before before, Floats (&sums)[Cells]) {
    constexpr bool kSmallSums = SimdFormats<Isa>::template kHasSmallSums<F>;
    constexpr int kGroupQuads = kQuads / F::kGroups;
    Floats scaled[Cells];
#pragma GCC unroll 2
    for (int group = 0; group < F::kGroups; ++group) {
      Ints totals[Cells];
#pragma GCC unroll 4
      for (int cell = 0; cell < Cells; ++cell) totals[cell] = x(cell)->starts[group] + Ints{};
#pragma GCC unroll 8
      for (int i = group * kGroupQuads; i < (group + 1) * kGroupQuads; ++i) {
        before(i);
#pragma GCC unroll 4
        for (int cell = 0; cell < Cells; ++cell) {
          const Ints codes = load_as<int32_t>(x(cell)->codes + 4 * i) + Ints{};
          totals[cell] = Isa::template add_products<kSmallSums, F::kZero>(totals[cell], weights(cell).quad(i), codes);
          Vectors::keep_in_register(totals[cell]);
        }
      }
#pragma GCC unroll 4
      for (int cell = 0; cell < Cells; ++cell) {
        const Floats part = Isa::template finish_sums<kSmallSums>(totals[cell]) * weights(cell).scale(group);
        scaled[cell] = group == 0 ? part : scaled[cell] + part;
      }
    }
#pragma GCC unroll 4
    for (int cell = 0; cell < Cells; ++cell) {
      sums[cell] += scaled[cell] * x(cell)->scale;
      if constexpr (F::kHasOffset) {
#pragma GCC unroll 2
        for (int group = 0; group < F::kGroups; ++group)
          sums[cell] += weights(cell).offset(group) * x(cell)->sums[group];
      }
    }
  }

  // ---- One token, whose cells are strips

  static constexpr int kPanelStrips = kPanelRows / kLanes;
  static constexpr int kPanels = Isa::kGridStrips / kPanelStrips;  // that advance together

  TANDEM_INLINE static void add_strips(const Tile& tile, const std::byte* const* panels, unsigned block,
                                       Floats (&sums)[Isa::kGridStrips]) {
    const ByteBlock* x = opaque(reinterpret_cast<const ByteBlock*>(tile.inputs[0])) + block;
    // Blocks may share the factors of their scales, which are worth keeping, and lines of codes, which are not.
    const std::byte* spans[kPanels];
#pragma GCC unroll 4
    for (int index = 0; index < kPanels; ++index) spans[index] = reread(panels[index] + F::span_offset(block));
    add_cells(
        [&](int cell) {
          const int row = cell % kPanelStrips * kLanes;
          return PackedBlock{{tile.shape, spans[cell / kPanelStrips], row, block % F::kSpanBlocks},
                             {tile.shape, panels[cell / kPanelStrips], row, block}};
        },
        [&](int /*cell*/) { return x; },
        [&](int quad) {
          if (quad * kPanels % kQuads != 0) return;
          Prefetch<F, CacheLevel::kFirst>(tile, panels[quad * kPanels / kQuads], block).all_lines();
        },
        sums);
  }

  // Spans are unrolled, so that every shift and offset is a constant. The tile is a copy, which the compiler knows
  // that no store changes.
  __attribute__((flatten, noinline)) static void multiply_strips(const Tile& original, TileSums& sums) {
    const Tile tile = original;
    const unsigned blocks = tile.blocks;
    Floats cells[kTilePanels / kPanels][Isa::kGridStrips] = {};
    for (unsigned span = 0; span * F::kSpanBlocks < blocks; ++span) {
#pragma GCC unroll 8
      for (unsigned in_span = 0; in_span < F::kSpanBlocks; ++in_span) {
        const unsigned block = span * F::kSpanBlocks | in_span;
        if (block >= blocks) break;
#pragma GCC unroll 1
        for (int first = 0; first < kTilePanels; first += kPanels)
          add_strips(tile, tile.panels + first, block, cells[first / kPanels]);
      }
    }
    memcpy(sums.of[0], cells, sizeof cells);
  }

  // ---- Any number of tokens, which are the cells

  // From token `first` on: `Tokens` at a time, and the rest one by one.
  template <int Tokens>
  TANDEM_INLINE static void add_tokens(const DecodedBlock* weights, const Tile& tile, int first, int block,
                                       float* sums) {
    for (; first + Tokens <= tile.tokens; first += Tokens) {
      const std::array x = inputs_at<ByteBlock, Tokens>(tile.inputs + first, block);
      Floats cells[Tokens];
#pragma GCC unroll 4
      for (int cell = 0; cell < Tokens; ++cell) cells[cell] = Vectors::load(sums + (first + cell) * kTileRows);
      add_cells([&](int /*cell*/) -> const DecodedBlock& { return *weights; }, [&](int cell) { return x[cell]; },
                [](int /*quad*/) {}, cells);
#pragma GCC unroll 4
      for (int cell = 0; cell < Tokens; ++cell) Vectors::store(sums + (first + cell) * kTileRows, cells[cell]);
    }
    if constexpr (Tokens > 1) add_tokens<1>(weights, tile, first, block, sums);
  }

  __attribute__((flatten, noinline)) static void multiply_tokens(const Tile& original, TileSums& sums) {
    const Tile tile = original;
    for (int block = 0; block < tile.blocks; ++block) {
      for (int index = 0; index < tile.panel_count; ++index) {
        Prefetch<F, CacheLevel::kFirst>(tile, tile.panels[index], block).all_lines();
#pragma GCC unroll 1
        for (int row = 0; row < kPanelRows; row += kLanes) {
          const DecodedBlock weights({tile.shape, tile.panels[index], row, static_cast<unsigned>(block)});
          add_tokens<4>(&weights, tile, 0, block, &sums.of[0][index * kPanelRows + row]);
        }
      }
    }
  }
};

}  // namespace tandem::cpu
