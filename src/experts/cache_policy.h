#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "experts/popularity.h"

namespace tandem {

// Decides which experts get the cache's slots: LFU, with counts that decay over the steps. Experts are numbered from 0
// over all layers. It touches no device, so it is tested without a GPU.
class CachePolicy {
 public:
  // An upload costs about what a miss does, so a newcomer must lead by a few picks.
  static constexpr float kLeadInPicks = 2.5F;

  struct Admission {
    int expert;
    int slot;
    int evicted;  // -1 if the slot was free
  };
  // An expert that had to leave slot `from`. If it found no other, `to.slot` is -1.
  struct Move {
    int from;
    Admission to;
  };

  CachePolicy(int experts, int slots);

  // The step may still be reading the expert when it ends, so it keeps any slot that it has. Only picks that teach
  // count towards a slot.
  void note_pick(int expert, bool teaches = true);
  // Ends a step, and gives slots to some of its misses for which `may_admit` holds.
  std::vector<Admission> end_step(const std::function<bool(int expert)>& may_admit);
  // The same, but its misses wait for the next step's end.
  void end_step_without_admitting();
  // Gives a free slot to an expert that has none.
  Admission admit(int expert);

  // Takes slots out of use until each is restored as often. Their experts take the slots of less popular ones.
  std::vector<Move> withdraw(std::span<const int> slots);
  // The same for the slot of an expert that needs none any more. Returns that slot.
  int withdraw_slot_of(int expert);
  void restore(int slot);
  // Forgets every count and every expert, and returns those that had slots.
  std::vector<int> clear();

  [[nodiscard]] int free_slots() const { return static_cast<int>(free_slots_.size()); }
  [[nodiscard]] size_t held() const { return expert_in_.size() - std::ranges::count(expert_in_, -1); }
  [[nodiscard]] bool holds(int expert) const { return slot_of_[expert] >= 0; }
  [[nodiscard]] float score(int expert) const { return popularity_.of(expert); }
  // Of the experts that have slots; negative if there are none.
  [[nodiscard]] float lowest_score() const;

 private:
  Admission assign(int expert, int slot);
  [[nodiscard]] std::vector<int> coldest(size_t count) const;
  std::vector<Admission> place(std::span<const int> experts, float lead);

  Popularity popularity_;
  int64_t step_ = 1;
  std::vector<int64_t> last_picked_;  // in which step
  std::vector<int> slot_of_;
  std::vector<int> expert_in_;
  std::vector<int> withdrawals_;  // by slot
  std::vector<int> free_slots_;
  std::vector<int> missed_;
};

}  // namespace tandem
