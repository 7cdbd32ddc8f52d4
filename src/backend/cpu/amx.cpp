// Matrix products on AMX tiles, with activations in BF16. A block of a panel, widened to BF16, is exactly one tile:
// 16 lines, each a pair of columns for 16 rows. Which columns pair up is whatever is cheapest to decode, and
// activations are put in the same order.

// g++ 12's AVX-512 headers trip its own warnings.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <type_traits>

#include "backend/cpu/prefetch.h"

namespace tandem::cpu {
namespace {

constexpr int kTileHeight = 16;

struct alignas(64) TileData {
  __m512i lines[kTileHeight];
};

// The instructions are written out because g++ 12's intrinsics do not declare the memory that they read.
// Tiles 0 to 3 hold the sums of the four panels, 4 the activations, and 5 to 7 weights.

void configure_tiles() {
  struct alignas(64) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } const config;
  asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
}

void release_tiles() { asm volatile("tilerelease" : : : "memory"); }

template <int Tmm>
TANDEM_INLINE void load_tile(const void* lines) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(lines), "r"(size_t{kLineBytes}), "i"(Tmm) : "memory");
}

template <int Sums, int Weights>
TANDEM_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c1, %%tmm4, %%tmm%c0" : : "i"(Sums), "i"(Weights));
}

// Stores a panel's sums for 16 tokens, and starts them again from zero.
template <int Panel>
TANDEM_INLINE void take_sums(float (*sums)[kTileRows]) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)\n\ttilezero %%tmm%c2"
               :
               : "r"(sums[0] + Panel * kPanelRows), "r"(sizeof sums[0]), "i"(Panel)
               : "memory");
}

template <class Body>
TANDEM_INLINE void for_each_panel(const Body& body) {
  body(std::integral_constant<int, 0>{});
  body(std::integral_constant<int, 1>{});
  body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 3>{});
}

// A word's codes pair up as (i, i + half of them).
template <class F>
void encode(const float* x, int columns, std::byte* encoded) {
  constexpr int kCodesPerWord = kBlockColumns / F::kLines;
  struct Order {
    uint16_t columns[kBlockColumns];
  };
  static constexpr Order kOrder = [] {
    Order order{};
    for (int i = 0; i < kBlockColumns; ++i) {
      order.columns[i] = i / kCodesPerWord * kCodesPerWord + i % kCodesPerWord / 2 + i % 2 * kCodesPerWord / 2;
    }
    return order;
  }();
  for (int i = 0; i < columns; i += kBlockColumns) {
    const auto rounded =
        reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(_mm512_loadu_ps(x + i + 16), _mm512_loadu_ps(x + i)));
    _mm512_storeu_si512(encoded + i * sizeof(Bf16), _mm512_permutexvar_epi16(_mm512_loadu_si512(&kOrder), rounded));
  }
}

// Each widen() returns the tile of a block, which may be in `room`.

TANDEM_INLINE const void* widen(Bf16Format /*format*/, const std::byte* panel, int block, TileData& /*room*/) {
  return panel + Bf16Format::block_offset(block);
}

// The two bytes of the BF16 of each E4M3 magnitude.
struct Fp8Table {
  alignas(64) uint8_t low[128];
  alignas(64) uint8_t high[128];
};

constexpr Fp8Table kFp8Table = [] {
  constexpr int kSubnormals[8] = {0, 0x3b00, 0x3b80, 0x3bc0, 0x3c00, 0x3c20, 0x3c40, 0x3c60};
  Fp8Table table{};
  for (int code = 0; code < 128; ++code) {
    const int bits = code < 8 ? kSubnormals[code] : (code + (120 << 3)) << 4;
    table.low[code] = bits & 0xff;
    table.high[code] = bits >> 8;
  }
  return table;
}();

TANDEM_INLINE const void* widen(Fp8Format /*format*/, const std::byte* panel, int block, TileData& room) {
  constexpr __mmask64 kHighBytes = 0xaaaaaaaaaaaaaaaa;
  const auto look_up = [](const uint8_t* table, __m512i codes) {
    return _mm512_permutex2var_epi8(_mm512_load_si512(table), codes, _mm512_load_si512(table + 64));
  };
#pragma GCC unroll 8
  for (int line = 0; line < Fp8Format::kLines; ++line) {
    const __m512i codes = _mm512_loadu_si512(panel + Fp8Format::block_offset(block) + line * kLineBytes);
    const __m512i low = look_up(kFp8Table.low, codes);
    const __m512i high = look_up(kFp8Table.high, codes) | (codes & _mm512_set1_epi8(-128));
    room.lines[2 * line] = _mm512_mask_blend_epi8(kHighBytes, low, _mm512_slli_epi16(high, 8));
    room.lines[2 * line + 1] = _mm512_mask_blend_epi8(kHighBytes, _mm512_srli_epi16(low, 8), high);
  }
  return &room;
}

// The scale is a power of two, so it goes into the exponents exactly. It is held to 2^-125 .. 2^125.
TANDEM_INLINE const void* widen(Mxfp4Format /*format*/, const std::byte* panel, int block, TileData& room) {
  alignas(64) static constexpr uint16_t kValues[16] = {0x0000, 0x3f00, 0x3f80, 0x3fc0, 0x4000, 0x4040, 0x4080, 0x40c0,
                                                       0x8000, 0xbf00, 0xbf80, 0xbfc0, 0xc000, 0xc040, 0xc080, 0xc0c0};
  const __m512i values = _mm512_broadcast_i64x4(load_as<__m256i>(kValues));
  __m512i scales =
      _mm512_srli_epi32(_mm512_loadu_si512(panel + Mxfp4Format::scale_line_offset(block)), 8 * (block % 4)) &
      _mm512_set1_epi32(0xff);
  scales = _mm512_min_epi32(_mm512_max_epi32(scales, _mm512_set1_epi32(2)), _mm512_set1_epi32(252));
  const __m512i exponents =
      _mm512_sub_epi16(_mm512_slli_epi32(scales, 7) | _mm512_slli_epi32(scales, 23), _mm512_set1_epi16(127 << 7));
#pragma GCC unroll 16
  for (int pair = 0; pair < kTileHeight; ++pair) {
    const __m512i words = _mm512_loadu_si512(panel + Mxfp4Format::block_offset(block) + pair / 4 * kLineBytes);
    const __m512i codes = pair % 4 == 0 ? words : _mm512_srli_epi16(words, 4 * (pair % 4));
    const __m512i unscaled = _mm512_permutexvar_epi16(codes, values);
    room.lines[pair] =
        _mm512_mask_add_epi16(unscaled, _mm512_test_epi16_mask(codes, _mm512_set1_epi16(7)), unscaled, exponents);
  }
  return &room;
}

// Each block is widened while the tiles work on the one before.
template <class F>
__attribute__((flatten)) void multiply_16_tokens(const Tile& tile, int first_token, float (*sums)[kTileRows]) {
  constexpr bool kScalesApart = std::is_same_v<F, Fp8Format>;
  const int tokens = lesser(kTileHeight, tile.tokens - first_token);
  const std::byte* panels[kTilePanels];
  for (int p = 0; p < kTilePanels; ++p) panels[p] = tile.panels[lesser(p, tile.panel_count - 1)];
  TileData inputs[2] = {};
  TileData rooms[2][kTilePanels];
  const void* weights[kTilePanels];
  const auto gather_inputs = [&](int block) {
    for (int i = 0; i < tokens; ++i) {
      inputs[block % 2].lines[i] = _mm512_loadu_si512(tile.inputs[first_token + i] + block * kLineBytes);
    }
  };
  if (kScalesApart) memset(sums, 0, kTileHeight * sizeof sums[0]);
  gather_inputs(0);
  for (int p = 0; p < kTilePanels; ++p) weights[p] = widen(F{}, panels[p], 0, rooms[0][p]);

  for (int block = 0; block < tile.blocks; ++block) {
    const int next = lesser(block + 1, tile.blocks - 1);
    load_tile<4>(&inputs[block % 2]);
    if (next != block) gather_inputs(next);
    for_each_panel([&](auto p) {
      load_tile<5 + p % 3>(weights[p]);
      multiply_tiles<p, 5 + p % 3>();
      if (first_token == 0) Prefetch<F>(tile, panels[p], block).all_lines();
      weights[p] = widen(F{}, panels[p], next, rooms[(block + 1) % 2][p]);
    });
    if (kScalesApart && ((block + 1) % Fp8Format::kBlocksPerScale == 0 || next == block)) {
      alignas(64) float unscaled[kTileHeight][kTileRows];
      for_each_panel([&](auto p) { take_sums<p>(unscaled); });
      for (int row = 0; row < kTileRows; row += kPanelRows) {
        const float scale = Fp8Format::raw_scale(panels[row / kPanelRows], tile.columns, 0, block);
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
  configure_tiles();  // which also clears them
  for (int first = 0; first < tile.tokens; first += kTileHeight) multiply_16_tokens<F>(tile, first, sums.of + first);
  release_tiles();
}

double burst() {
  constexpr int kRounds = 1 << 15;
  configure_tiles();
  for (int round = 0; round < kRounds; ++round) for_each_panel([](auto p) { multiply_tiles<p, 5>(); });
  release_tiles();
  return 2.0 * kRounds * kTilePanels * kTileHeight * kPanelRows * kBlockColumns;
}

template <class F>
constexpr FormatKernels kFormat{kLineBytes, encode<F>, multiply<F>, burst};

}  // namespace

constexpr FormatKernels kAmxFormats[kFormatCount]{kFormat<Bf16Format>, kFormat<Fp8Format>, kFormat<Mxfp4Format>};

}  // namespace tandem::cpu
