#pragma once

#include <deque>
#include <utility>

#include "backend/backend.h"

namespace tandem {

// What attention remembers. A page holds every layer's entries for kPageTokens tokens, and a slot every layer's
// rings for one sequence. Each is one run of bytes, and neither needs clearing before it is reused. A snapshot is the
// start of a slot: the rings that a sequence still needs when it begins a new page.
class AttentionState {
 public:
  // Before anything is declared.
  void use_fp8() { fp8_ = true; }
  [[nodiscard]] bool uses_fp8() const { return fp8_; }

  // The references stay valid, and have their addresses after allocate(). With FP8 in use, that is the type of an
  // entry's first `fp8_width` columns.
  const PagedCache& declare_cache(int width, int ratio, int fp8_width);
  const RecentRows& declare_ring(int capacity, int row_bytes, bool spans_pages);

  [[nodiscard]] size_t page_bytes() const { return page_.bytes(); }
  [[nodiscard]] size_t slot_bytes() const { return snapshot_.bytes() + rest_of_slot_.bytes(); }
  [[nodiscard]] size_t snapshot_bytes() const { return snapshot_.bytes(); }
  // The length of the longest cache of a sequence.
  [[nodiscard]] int most_entries(int tokens) const;

  void allocate(Backend& backend, int pages, int slots);
  [[nodiscard]] std::byte* page(int index) const { return pages_.get() + index * page_bytes(); }
  [[nodiscard]] std::byte* slot(int index) const { return slots_.get() + index * slot_bytes(); }

 private:
  bool fp8_ = false;
  Layout page_;
  Layout snapshot_;
  Layout rest_of_slot_;
  std::deque<std::pair<PagedCache, size_t>> caches_;  // with their offsets
  std::deque<std::pair<RecentRows, size_t>> rings_;
  Buffer pages_;
  Buffer slots_;
};

}  // namespace tandem
