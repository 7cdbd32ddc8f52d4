#pragma once

#include "backend/cpu/kernels.h"
#include "backend/cpu/opaque.h"

namespace tandem::cpu {

// Kernels that use weights straight from memory fetch into the first level, so that each line is asked for once. Those
// that widen them first keep that level for the result.
enum class CacheLevel : uint8_t { kFirst, kSecond };

// Asks for the bytes that one of a tile's panels will need some spans after this block. A core stalls when it has too
// many such requests open, so they are best spread through its arithmetic.
template <class F, CacheLevel Level>
class Prefetch {
 public:
  // A block's share of its span; some blocks have one more.
  static constexpr int kLines = F::kSpanWords / F::kSpanBlocks;

  TANDEM_INLINE Prefetch(const Tile& tile, const std::byte* panel, unsigned block)
      : one_more_(lines_before(block % F::kSpanBlocks + 1) - lines_before(block % F::kSpanBlocks) > kLines) {
    const size_t offset = F::span_offset(block) + kDistance;
    const size_t used = F::trailer_offset(tile.blocks);
    ahead_ = opaque(panel + (offset < used ? offset : offset + tile.next_panel_offset - used)) +
             lines_before(block % F::kSpanBlocks) * kLineBytes;
  }

  TANDEM_INLINE void line(int index) const {
    fetch(ahead_ + index * kLineBytes);
    if (index == kLines - 1 && one_more_) fetch(ahead_ + kLines * kLineBytes);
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
        fetch(tile.panels[index] + tile.next_panel_offset + offset);
      }
    }
  }

 private:
  static constexpr size_t kSpanBytes = size_t{F::kSpanWords} * kLineBytes;
  static constexpr size_t kDistance = round_up<size_t>(Level == CacheLevel::kFirst ? 2048 : 4096, kSpanBytes);

  TANDEM_INLINE static size_t lines_before(size_t block) { return block * F::kSpanWords / F::kSpanBlocks; }
  TANDEM_INLINE static void fetch(const std::byte* line) {
    __builtin_prefetch(line, 0, Level == CacheLevel::kFirst ? 3 : 2);
  }

  const std::byte* ahead_;
  bool one_more_;
};

}  // namespace tandem::cpu
