// Matrix products on AMX tiles, with activations in BF16. A Bf16Block is exactly one tile. Formats that do not widen to
// one stay with AVX-512.

#include <type_traits>

#include "backend/cpu/amx_tiles.h"
#include "backend/cpu/bf16_weights.h"
#include "backend/cpu/prefetch.h"

namespace tandem::cpu {
namespace {

// Tiles 0 to 3 hold the sums of the four panels, 4 the activations, and 5 to 7 weights.

// Stores a panel's sums for 16 tokens, and starts them again from zero.
template <int Panel>
TANDEM_INLINE void take_sums(float (*sums)[kTileRows]) {
  take_tile<Panel>(sums[0] + Panel * kPanelRows, sizeof sums[0]);
}

template <class Body>
TANDEM_INLINE void for_each_panel(const Body& body) {
  body(std::integral_constant<int, 0>{});
  body(std::integral_constant<int, 1>{});
  body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 3>{});
}

// Each block is widened while the tiles work on the one before.
template <class F>
__attribute__((flatten)) void multiply_16_tokens(const Tile& tile, int first_token, float (*sums)[kTileRows]) {
  constexpr bool kScalesApart = F::kTrailer != Trailer::kNone;
  const int tokens = lesser(kTileHeight, tile.tokens - first_token);
  const std::byte* panels[kTilePanels];
  for (int p = 0; p < kTilePanels; ++p) panels[p] = tile.panels[lesser(p, tile.panel_count - 1)];
  Bf16Block inputs[2] = {};
  Bf16Block rooms[2][kTilePanels];
  const void* weights[kTilePanels];
  const auto gather_inputs = [&](int block) {
    for (int i = 0; i < tokens; ++i) {
      inputs[block % 2].lines[i] = _mm512_loadu_si512(tile.inputs[first_token + i] + block * kLineBytes);
    }
  };
  if (kScalesApart) memset(sums, 0, kTileHeight * sizeof sums[0]);
  gather_inputs(0);
  for (int p = 0; p < kTilePanels; ++p) weights[p] = widen_block<F>(panels[p], 0, rooms[0][p]);

  for (int block = 0; block < tile.blocks; ++block) {
    const int next = lesser(block + 1, tile.blocks - 1);
    load_tile<4>(&inputs[block % 2]);
    if (next != block) gather_inputs(next);
    for_each_panel([&](auto p) {
      load_tile<5 + p % 3>(weights[p]);
      multiply_tiles<p, 4, 5 + p % 3>();
      if (first_token == 0) Prefetch<F, CacheLevel::kSecond>(tile, panels[p], block).all_lines();
      weights[p] = widen_block<F>(panels[p], next, rooms[(block + 1) % 2][p]);
    });
    const size_t scale_offset = F::trailing_scale_offset(tile.shape, block);
    if (kScalesApart && (next == block || F::trailing_scale_offset(tile.shape, next) != scale_offset)) {
      alignas(64) float unscaled[kTileHeight][kTileRows];
      for_each_panel([&](auto p) { take_sums<p>(unscaled); });
      for (int row = 0; row < kTileRows; row += kPanelRows) {
        const std::byte* scales = panels[row / kPanelRows] + scale_offset;
        const __m512 scale =
            F::kTrailer == Trailer::kRowScales ? load_as<__m512>(scales) : _mm512_set1_ps(load_as<float>(scales));
        for (int i = 0; i < tokens; ++i) {
          _mm512_store_ps(sums[i] + row, _mm512_load_ps(sums[i] + row) + _mm512_load_ps(unscaled[i] + row) * scale);
        }
      }
    }
  }
  if (!kScalesApart) for_each_panel([&](auto p) { take_sums<p>(sums); });
}

template <class F>
void multiply(const Tile& tile, TileSums& sums) {
  if (tile.blocks == 0) return void(memset(&sums, 0, sizeof sums));
  Prefetch<F, CacheLevel::kSecond>::trailers(tile);
  configure_tiles();
  for (int first = 0; first < tile.tokens; first += kTileHeight) multiply_16_tokens<F>(tile, first, sums.of + first);
  release_tiles();
}

double burst() {
  constexpr int kRounds = 1 << 15;
  configure_tiles();
  for (int round = 0; round < kRounds; ++round) for_each_panel([](auto p) { multiply_tiles<p, 4, 5>(); });
  release_tiles();
  return 2.0 * kRounds * kTilePanels * kTileHeight * kPanelRows * kBlockColumns;
}

template <class F>
constexpr FormatKernels kernels_of(F format) {
  if constexpr (requires(Bf16Block room) { widen(format, nullptr, 0, room); }) {
    return {kLineBytes, kEncodePairsFor<F>, multiply<F>, burst};
  } else {
    return {};
  }
}

}  // namespace

constexpr FormatTable kAmxFormats = AllFormats::table([](auto format) { return kernels_of(format); });

}  // namespace tandem::cpu
