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
  // A block's share of its span; some blocks have one more.
  static constexpr int kLines = F::kSpanWords / F::kSpanBlocks;

  TANDEM_INLINE Prefetch(const Tile& tile, const std::byte* panel, unsigned block)
      : one_more_(lines_before(block + 1) - lines_before(block) > kLines) {
    const size_t offset = lines_before(block) * kLineBytes + kDistance;
    const size_t used = F::trailer_offset(tile.blocks);
    ahead_ = opaque(panel + (offset < used ? offset : offset + tile.next_panel_offset - used));
  }

  TANDEM_INLINE void line(int index) const {
    _mm_prefetch(ahead_ + index * kLineBytes, _MM_HINT_T1);
    if (index == kLines - 1 && one_more_) _mm_prefetch(ahead_ + kLines * kLineBytes, _MM_HINT_T1);
  }

  TANDEM_INLINE void all_lines() const {
#pragma GCC unroll 32
    for (int index = 0; index < kLines; ++index) line(index);
  }

  // The trailing scales of the panels that come next.
  TANDEM_INLINE static void trailers(const Tile& tile) {
    for (int index = 0; F::kTrailer != Trailer::kNone && index < tile.panel_count; ++index) {
      for (size_t offset = F::trailer_offset(tile.shape.blocks()); offset < tile.shape.panel_bytes;
           offset += kLineBytes) {
        _mm_prefetch(tile.panels[index] + tile.next_panel_offset + offset, _MM_HINT_T1);
      }
    }
  }

 private:
  static constexpr size_t kDistance = 4096;
  TANDEM_INLINE static size_t lines_before(size_t block) { return block * F::kSpanWords / F::kSpanBlocks; }

  const std::byte* ahead_;
  bool one_more_;
};

}  // namespace tandem::cpu
