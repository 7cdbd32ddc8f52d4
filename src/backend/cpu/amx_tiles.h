#pragma once

// AMX instructions, on eight tiles of 16 lines of 64 bytes. They are written out because g++ 12's intrinsics do not
// declare the memory that they read.

#include "backend/cpu/avx512_intrinsics.h"
#include "formats/packed_layout.h"

namespace tandem::cpu {

inline constexpr int kTileHeight = 16;

// Also clears them.
TANDEM_INLINE void configure_tiles() {
  struct alignas(64) {
    uint8_t palette = 1;
    uint8_t reserved[15] = {};
    uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } const config;
  asm volatile("ldtilecfg %0" : : "m"(config) : "memory");
}

TANDEM_INLINE void release_tiles() { asm volatile("tilerelease" : : : "memory"); }

template <int Tmm>
TANDEM_INLINE void load_tile(const void* lines, size_t stride = kLineBytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(lines), "r"(stride), "i"(Tmm) : "memory");
}

// Stores a tile, and starts it again from zero.
template <int Tmm>
TANDEM_INLINE void take_tile(void* lines, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)\n\ttilezero %%tmm%c2" : : "r"(lines), "r"(stride), "i"(Tmm) : "memory");
}

// Sums[i][j] += sum over k of Left[i][k] * Right[k / 2][j][k % 2], from BF16 to FP32.
template <int Sums, int Left, int Right>
TANDEM_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(Left), "i"(Right));
}

}  // namespace tandem::cpu
