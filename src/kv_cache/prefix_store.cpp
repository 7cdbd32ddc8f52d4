#include "kv_cache/prefix_store.h"

#include <algorithm>
#include <utility>

#include "backend/pinning.h"

namespace tandem {
namespace {

bool ends(const Segment& segment, const SnapshotOrder& order) {
  return order.tokens == segment.position + std::ssize(segment.tokens);
}

}  // namespace

PrefixStore::PrefixStore(Backend& backend, const KvCache& state, const PrefixPlan& plan)
    : backend_(backend),
      state_(state),
      span_pages_(pages_per_span(plan.recurrent)),
      targets_{backend.allocate_mapped(plan.snapshots * sizeof(SnapshotTarget))} {}

PrefixPlan PrefixStore::allocate(std::span<PrefixStore* const> stores, const PrefixPlan& wanted) {
  size_t widest_span = 1;
  for (const PrefixStore* store : stores) widest_span = std::max(widest_span, store->span_bytes());
  const int spans_per_piece = static_cast<int>(std::max<size_t>(kPinnedPieceBytes / widest_span, 1));
  const int wanted_spans = wanted.ram_pages / pages_per_span(wanted.recurrent);
  int spans = 0;
  while (spans < wanted_spans) {
    const int more = std::min(spans_per_piece, wanted_spans - spans);
    if (!std::ranges::all_of(stores, [&](PrefixStore* store) { return store->try_add_piece(more); })) break;
    spans += more;
  }

  PrefixPlan plan{.enabled = wanted.enabled && (wanted.snapshots == 0 || spans > 0),
                  .ram_pages = spans * pages_per_span(wanted.recurrent),
                  .snapshots = std::min(wanted.snapshots, spans),
                  .recurrent = wanted.recurrent};
  for (PrefixStore* store : stores) {
    store->spans_per_piece_ = spans_per_piece;
    store->pieces_.resize(ceil_div(spans, spans_per_piece));  // gives back a piece that a later rank could not match
    plan.bytes += spans * store->span_bytes();
  }
  return plan;
}

size_t PrefixStore::span_bytes() const { return span_pages_ * state_.page_bytes() + state_.snapshot_bytes(); }

bool PrefixStore::try_add_piece(int spans) {
  Buffer memory = backend_.try_allocate_mapped(spans * span_bytes());
  if (!memory) return false;
  std::byte* snapshots = memory.get() + spans * span_pages_ * state_.page_bytes();
  pieces_.push_back({std::move(memory), snapshots});
  return true;
}

std::byte* PrefixStore::page(int index) const {
  const int pages_per_piece = spans_per_piece_ * span_pages_;
  return pieces_[index / pages_per_piece].memory.get() + index % pages_per_piece * state_.page_bytes();
}

std::byte* PrefixStore::snapshot(int index) const {
  return pieces_[index / spans_per_piece_].snapshots + index % spans_per_piece_ * state_.snapshot_bytes();
}

void PrefixStore::issue(const StateMove& move) {
  switch (move.kind) {
    case StateMove::kPageToRam:
      return backend_.copy(page(move.to), state_.page(move.from), state_.page_bytes());
    case StateMove::kPageFromRam:
      return backend_.copy(state_.page(move.to), page(move.from), state_.page_bytes());
    case StateMove::kSnapshotToSlot:
      return backend_.copy(state_.slot(move.to), snapshot(move.from), state_.snapshot_bytes());
  }
}

void PrefixStore::issue(std::span<const StateMove> moves) {
  for (const StateMove& move : moves) issue(move);
}

std::span<std::byte> PrefixStore::at(StatePlace place) const {
  if (place.kind == StatePlace::kSnapshot) return {snapshot(place.index), state_.snapshot_bytes()};
  return {place.kind == StatePlace::kPage ? state_.page(place.index) : page(place.index), state_.page_bytes()};
}

void PrefixStore::begin_step(std::span<const StateMove> moves, std::span<const Segment> segments, Step& step) {
  issue(moves);
  step.snapshots = targets_.get();
  int first_row = 0;
  for (const Segment& segment : segments) {
    for (const SnapshotOrder& order : segment.snapshots) {
      if (ends(segment, order)) continue;
      targets_.get()[step.snapshot_count++] = {first_row + order.tokens - 1 - segment.position,
                                               snapshot(order.snapshot)};
    }
    first_row += static_cast<int>(segment.tokens.size());
  }
}

void PrefixStore::end_step(std::span<const Segment> segments) {
  for (const Segment& segment : segments) {
    for (const SnapshotOrder& order : segment.snapshots) {
      if (ends(segment, order))
        backend_.copy(snapshot(order.snapshot), state_.slot(segment.slot), state_.snapshot_bytes());
    }
  }
}

}  // namespace tandem
