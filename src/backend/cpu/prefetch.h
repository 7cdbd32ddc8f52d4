#pragma once

#include <immintrin.h>

#include "backend/cpu/kernels.h"

namespace tandem::cpu {

// Asks for the bytes that each of a tile's panels will need some blocks after this one.
template <class F>
class Prefetch {
 public:
  TANDEM_INLINE Prefetch(const Tile& tile, int block)
      : offset_(F::block_offset(block) + kDistance),
        scales_follow_(F::block_offset(block + 1) - F::block_offset(block) > F::kLines * kLineBytes) {
    const size_t used = F::block_offset(tile.blocks - 1) + F::kLines * kLineBytes;
    if (offset_ >= used) offset_ += tile.next_panel_offset - used;
  }

  TANDEM_INLINE void operator()(const std::byte* panel) const {
#pragma GCC unroll 16
    for (int line = 0; line < F::kLines; ++line) _mm_prefetch(panel + offset_ + line * kLineBytes, _MM_HINT_T1);
    if (scales_follow_) _mm_prefetch(panel + offset_ + F::kLines * kLineBytes, _MM_HINT_T1);
  }

 private:
  static constexpr size_t kDistance = 4096;
  size_t offset_;
  bool scales_follow_;
};

}  // namespace tandem::cpu
