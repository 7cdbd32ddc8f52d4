// Bf16Attention on AMX tiles.

#include "backend/cpu/amx_tiles.h"
#include "backend/cpu/bf16_attention.h"

namespace tandem::cpu {
namespace {

struct TileProducts {
  static constexpr int kRows = QueryBlock::kRows;
  static constexpr int kSide = 2 * kTileHeight;  // of two tiles' sums, and of one tile's BF16 line

  TANDEM_INLINE static void begin() { configure_tiles(); }
  TANDEM_INLINE static void end() { release_tiles(); }

  template <bool Adds>
  static void multiply_32(const Bf16* left, size_t stride, const uint32_t (*right)[kRows], int inputs,
                          float (*out)[kRows], int rows) {
    constexpr size_t kPitch = sizeof out[0];
    for (int row = 0; row < rows; row += kSide) {
      if (Adds) {
        load_tile<0>(out[0] + row, kPitch);
        load_tile<1>(out[0] + row + kTileHeight, kPitch);
        load_tile<2>(out[kTileHeight] + row, kPitch);
        load_tile<3>(out[kTileHeight] + row + kTileHeight, kPitch);
      }
      for (int i = 0; i < inputs; i += kSide) {
        load_tile<4>(left + i, stride * sizeof(Bf16));
        load_tile<6>(right[i / 2] + row, kPitch);
        multiply_tiles<0, 4, 6>();
        load_tile<7>(right[i / 2] + row + kTileHeight, kPitch);
        multiply_tiles<1, 4, 7>();
        load_tile<5>(left + kTileHeight * stride + i, stride * sizeof(Bf16));
        multiply_tiles<2, 5, 6>();
        multiply_tiles<3, 5, 7>();
      }
      take_tile<0>(out[0] + row, kPitch);
      take_tile<1>(out[0] + row + kTileHeight, kPitch);
      take_tile<2>(out[kTileHeight] + row, kPitch);
      take_tile<3>(out[kTileHeight] + row + kTileHeight, kPitch);
    }
  }
};

}  // namespace

constexpr QueryBlockKernels kAmxQueryBlock{.score = Bf16Attention<TileProducts>::score,
                                           .mix = Bf16Attention<TileProducts>::mix};

}  // namespace tandem::cpu
