#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels.h"

namespace tandem::cpu {

// Hides where a pointer came from. Otherwise g++ works out each offset from it ahead of the loop, on the stack.
template <class T>
TANDEM_INLINE const T* opaque(const T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Asks for the bytes that one of a tile's panels will need some blocks after this one. A core stalls when it has too
// many such requests open, so they are best spread through its arithmetic.
template <class F>
class Prefetch {
 public:
  TANDEM_INLINE Prefetch(const Tile& tile, const std::byte* panel, int block)
      : scales_follow_(F::block_offset(block + 1) - F::block_offset(block) > F::kLines * kLineBytes) {
    const size_t offset = F::block_offset(block) + kDistance;
    const size_t used = F::block_offset(tile.blocks - 1) + F::kLines * kLineBytes;
    ahead_ = opaque(panel + (offset < used ? offset : offset + tile.next_panel_offset - used));
  }

  TANDEM_INLINE void line(int index) const {
    _mm_prefetch(ahead_ + index * kLineBytes, _MM_HINT_T1);
    if (index == F::kLines - 1 && scales_follow_) _mm_prefetch(ahead_ + F::kLines * kLineBytes, _MM_HINT_T1);
  }

  TANDEM_INLINE void all_lines() const {
#pragma GCC unroll 16
    for (int index = 0; index < F::kLines; ++index) line(index);
  }

 private:
  static constexpr size_t kDistance = 4096;
  const std::byte* ahead_;
  bool scales_follow_;
};

}  // namespace tandem::cpu
