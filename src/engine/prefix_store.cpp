#include "engine/prefix_store.h"

namespace tandem {
namespace {

bool ends(const Segment& segment, const SnapshotOrder& order) {
  return order.tokens == segment.position + std::ssize(segment.tokens);
}

}  // namespace

PrefixStore::PrefixStore(Backend& backend, const AttentionState& state, const PrefixPlan& plan)
    : backend_(backend),
      state_(state),
      pages_(backend.allocate_shared(plan.ram_pages * state.page_bytes())),
      snapshots_(backend.allocate_shared(plan.snapshots * state.snapshot_bytes())),
      targets_{backend.allocate_shared(plan.snapshots * sizeof(SnapshotTarget))} {}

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

void PrefixStore::begin_step(const Batch& batch, Step& step) {
  for (const StateMove& move : batch.moves) issue(move);
  step.snapshots = targets_.get();
  int first_row = 0;
  for (const Segment& segment : batch.segments) {
    for (const SnapshotOrder& order : segment.snapshots) {
      if (ends(segment, order)) continue;
      targets_.get()[step.snapshot_count++] = {first_row + order.tokens - 1 - segment.position,
                                               snapshot(order.snapshot)};
    }
    first_row += static_cast<int>(segment.tokens.size());
  }
}

void PrefixStore::end_step(const Batch& batch) {
  for (const Segment& segment : batch.segments) {
    for (const SnapshotOrder& order : segment.snapshots) {
      if (ends(segment, order))
        backend_.copy(snapshot(order.snapshot), state_.slot(segment.slot), state_.snapshot_bytes());
    }
  }
}

}  // namespace tandem
