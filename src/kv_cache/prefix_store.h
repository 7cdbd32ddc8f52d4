#pragma once

#include <span>
#include <vector>

#include "backend/views.h"
#include "kv_cache/kv_cache.h"
#include "kv_cache/prefix_plan.h"
#include "kv_cache/segment.h"

namespace tandem {

// One rank's RAM for the prefix cache: pages that have left the device, and snapshots of slots. With a GPU it is
// pinned, and so comes in pieces. A piece holds the pages and the snapshots of some of the plan's spans.
class PrefixStore {
 public:
  // It has no room until allocate().
  PrefixStore(Backend& backend, const KvCache& state, const PrefixPlan& plan);

  // Gives every rank's store the same room: that of `wanted`, or as much of it as the system will pin. Returns the plan
  // for that room, with the bytes of all ranks.
  static PrefixPlan allocate(std::span<PrefixStore* const> stores, const PrefixPlan& wanted);

  // Issues the moves, and tells the step of the snapshots that lie inside its segments.
  void begin_step(std::span<const StateMove> moves, std::span<const Segment> segments, Step& step);
  // Copies the snapshots at the ends of segments straight from the slots, so a decode graph never has to take one.
  void end_step(std::span<const Segment> segments);

  // For copies between steps.
  void issue(std::span<const StateMove> moves);
  [[nodiscard]] std::span<std::byte> at(StatePlace place) const;

 private:
  struct Piece {
    Buffer memory;  // the pages, then the snapshots
    std::byte* snapshots;
  };

  [[nodiscard]] size_t span_bytes() const;
  bool try_add_piece(int spans);
  [[nodiscard]] std::byte* page(int index) const;
  [[nodiscard]] std::byte* snapshot(int index) const;
  void issue(const StateMove& move);

  Backend& backend_;
  const KvCache& state_;
  int span_pages_;
  int spans_per_piece_ = 0;  // the last may have fewer
  std::vector<Piece> pieces_;
  Array<SnapshotTarget> targets_;
};

}  // namespace tandem
