#pragma once

#include "engine/batch.h"
#include "engine/plan.h"
#include "layers/state.h"

namespace tandem {

// The RAM of the prefix cache: pages that have left the device, and snapshots of slots.
class PrefixStore {
 public:
  PrefixStore(Backend& backend, const AttentionState& state, const PrefixPlan& plan);

  // Issues the batch's moves, and tells the step of the snapshots that lie inside its segments.
  void begin_step(const Batch& batch, Step& step);
  // Takes those at the ends of segments, straight from the slots. So a replayed step needs to know of none.
  void end_step(const Batch& batch);

 private:
  [[nodiscard]] std::byte* page(int index) const { return pages_.get() + index * state_.page_bytes(); }
  [[nodiscard]] std::byte* snapshot(int index) const { return snapshots_.get() + index * state_.snapshot_bytes(); }
  void issue(const StateMove& move);

  Backend& backend_;
  const AttentionState& state_;
  Buffer pages_;
  Buffer snapshots_;
  Array<SnapshotTarget> targets_;
};

}  // namespace tandem
