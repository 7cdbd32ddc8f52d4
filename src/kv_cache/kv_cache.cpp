#include "kv_cache/kv_cache.h"

#include <algorithm>

namespace tandem {

const PagedCache& KvCache::declare_cache(int width, int ratio, int fp8_width) {
  const PagedCache cache{.width = width, .ratio = ratio, .fp8_width = fp8_ ? fp8_width : 0};
  return caches_.emplace_back(cache, page_.add(static_cast<size_t>(cache.entry_bytes()) * (kPageTokens / ratio))).first;
}

const RecentRows& KvCache::declare_ring(int capacity, int row_bytes, bool spans_pages) {
  RecentRows ring{.capacity = capacity, .row_bytes = row_bytes, .slack = kMostTentativeRows};
  const size_t offset =
      (spans_pages ? snapshot_ : rest_of_slot_).add(static_cast<size_t>(ring.ring_rows()) * row_bytes);
  if (spans_pages) ring.snapshot_offset = static_cast<int64_t>(offset);
  return rings_.emplace_back(ring, offset).first;
}

const RecurrentState& KvCache::declare_recurrent(size_t bytes) {
  return recurrent_.emplace_back(RecurrentState{.snapshot_offset = snapshot_.add(bytes)});
}

int KvCache::most_entries(int tokens) const {
  int most = 0;
  for (const auto& [cache, offset] : caches_) most = std::max(most, tokens / cache.ratio);
  return most;
}

void KvCache::allocate(Backend& backend, size_t bytes_for_pages, int slots) {
  pages_ = backend.allocate(bytes_for_pages);
  slots_ = backend.allocate(slot_bytes() * slots);
  for (auto& [cache, offset] : caches_) {
    cache.base = pages_.get() + offset;
    cache.page_bytes = page_bytes();
  }
  for (auto& [ring, offset] : rings_) {
    ring.ring = slots_.get() + offset + (ring.snapshot_offset < 0 ? snapshot_bytes() : 0);
    ring.slot_bytes = slot_bytes();
  }
  for (RecurrentState& state : recurrent_) {
    state.first = slots_.get() + state.snapshot_offset;
    state.slot_bytes = slot_bytes();
  }
}

}  // namespace tandem
