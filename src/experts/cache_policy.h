#pragma once

#include <cstdint>
#include <vector>

namespace tandem {

// Decides which experts get the cache's slots: LFU, with counts that decay over the steps. Experts are numbered from 0
// over all layers. It touches no device, so it is tested without a GPU.
class CachePolicy {
 public:
  struct Admission {
    int expert;
    int slot;
    int evicted;  // -1 if the slot was free
  };

  CachePolicy(int experts, int slots);

  // Of an expert that may be cached. The step may still be reading it when it ends, so it keeps any slot that it has.
  // Only picks that teach count towards a slot.
  void note_pick(int expert, bool teaches = true);
  // Ends a step. If `may_admit`, gives slots to some of the step's misses.
  std::vector<Admission> end_step(bool may_admit);

  // Gives a free slot to an expert that has none.
  Admission admit(int expert);
  [[nodiscard]] int free_slots() const { return static_cast<int>(free_slots_.size()); }
  // Forgets everything, and returns the experts that had slots.
  std::vector<int> clear();

 private:
  Admission assign(int expert, int slot);

  // Counts that decay. Rather than shrinking them all at every step, new picks weigh more.
  std::vector<float> scores_;
  float pick_weight_ = 1;
  int64_t step_ = 1;
  std::vector<int64_t> last_picked_;  // in which step
  std::vector<int> slot_of_;
  std::vector<int> expert_in_;
  std::vector<int> free_slots_;
  std::vector<int> missed_;
};

}  // namespace tandem
