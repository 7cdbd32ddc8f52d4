#pragma once

#include <deque>
#include <utility>

#include "backend/backend.h"

namespace tandem {

// One rank's KV cache, in two kinds of memory:
// - A page holds every layer's entries for kPageTokens tokens. A sequence takes more pages as it grows.
// - A slot holds what is of fixed size for one sequence: recurrent state, and ring buffers for sliding windows and for
//   tokens that await compression.
// Each page and slot is contiguous, and needs no clearing before it is reused. The start of a slot, its snapshot, has
// all that outlives a page boundary. The prefix cache saves it to resume a sequence there.
class KvCache {
 public:
  // Call it before anything is declared.
  void use_fp8() { fp8_ = true; }
  [[nodiscard]] bool uses_fp8() const { return fp8_; }
  // For a layer that rounds its keys to FP8 however they are stored, because the model was trained so.
  void note_fp8_rounding() { rounds_to_fp8_ = true; }
  [[nodiscard]] bool has_fp8_values() const { return fp8_ || rounds_to_fp8_; }

  // A cache has an entry of `width` BF16 values for every `ratio` tokens. After use_fp8(), the first `fp8_width` of
  // them are FP8. The references that these functions return stay valid, and allocate() fills in their addresses.
  const PagedCache& declare_cache(int width, int ratio, int fp8_width);
  // A ring keeps a sequence's last `capacity` rows. With `spans_pages` it is a part of the snapshot.
  const RecentRows& declare_ring(int capacity, int row_bytes, bool spans_pages);
  const RecurrentState& declare_recurrent(size_t bytes);
  [[nodiscard]] bool is_recurrent() const { return !recurrent_.empty(); }

  [[nodiscard]] size_t page_bytes() const { return page_.bytes(); }
  [[nodiscard]] size_t slot_bytes() const { return snapshot_.bytes() + rest_of_slot_.bytes(); }
  [[nodiscard]] size_t snapshot_bytes() const { return snapshot_.bytes(); }
  // The most entries that any one cache holds for a sequence of that many tokens.
  [[nodiscard]] int most_entries(int tokens) const;

  // `bytes_for_pages` may be more than a whole number of them.
  void allocate(Backend& backend, size_t bytes_for_pages, int slots);
  [[nodiscard]] std::byte* page(int index) const { return pages_.get() + index * page_bytes(); }
  [[nodiscard]] std::byte* slot(int index) const { return slots_.get() + index * slot_bytes(); }

 private:
  bool fp8_ = false;
  bool rounds_to_fp8_ = false;
  Layout page_;
  Layout snapshot_;
  Layout rest_of_slot_;
  std::deque<std::pair<PagedCache, size_t>> caches_;  // each with its offset in a page
  std::deque<std::pair<RecentRows, size_t>> rings_;
  std::deque<RecurrentState> recurrent_;
  Buffer pages_;
  Buffer slots_;
};

}  // namespace tandem
