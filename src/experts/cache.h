#pragma once

#include <span>

#include "experts/cache_policy.h"
#include "experts/tail_split.h"

namespace tandem {

// Keeps copies of the experts that decoding picks most in spare GPU memory, which it borrows as slots of the largest
// expert's size. CachePolicy chooses the contents, and uploads run beside the decode steps.
//
// The GPU's tables change only between steps. An upload starts while the GPU finishes a step, into a slot that this
// step has not picked and that the next one's table lacks. The slot returns after the upload has arrived, so none is
// written while a kernel reads it.
//
// An expert that resides on the GPU cannot be evicted, as RAM has no copy. So when one is less popular than anything in
// the cache, it trades places with a cached one, and moves to that one's RAM. All of the GPU then follows the picks.
class ExpertCache {
 public:
  // It takes the first `slots` that fit in `memory`.
  ExpertCache(ExpertStore& store, Backend& gpu, std::span<const std::span<std::byte>> memory, int slots);

  // These four are for between steps. fill() fills the free slots and waits; decoding does so little by little.
  void fill();
  // Forgets all that it has learnt, and undoes the trades.
  void clear();
  // Leaves some memory to operations that are issued after the call, until restore() gets the same.
  void withdraw(std::span<const std::span<std::byte>> memory);
  void restore(std::span<const std::span<std::byte>> memory);

  // For every pick of a short step. A prompt's do not teach, so that it does not displace what decoding needs.
  void note_pick(ExpertId id, bool teaches);
  // What a miss has brought over need not cross the link again if the expert is admitted.
  void note_tail(ExpertId id, StagedTail tail);
  // When the CPU has done its part of that step.
  void end_step();

  // Whether it has a copy of the expert, or is making one.
  [[nodiscard]] bool holds(ExpertId id) const { return policy_.holds(id.number()); }
  // Of the slots that hold experts.
  [[nodiscard]] size_t bytes() const { return policy_.held() * slot_bytes_; }
  [[nodiscard]] uint64_t trades() const { return trades_; }
  [[nodiscard]] uint64_t admissions() const { return admissions_; }
  // Of the admitted bytes, those that came from tails.
  [[nodiscard]] uint64_t spared_bytes() const { return spared_bytes_; }

 private:
  struct Trade {
    ExpertId rising;
    ExpertId sinking;
    int slot = -1;  // of the first, while it is under way
  };

  [[nodiscard]] std::vector<int> slots_in(std::span<const std::span<std::byte>> memory) const;
  void admit();
  void admit_to_free_slots(size_t most, std::vector<CachePolicy::Admission>& admissions);
  void add_copies(int number, std::byte* slot, std::vector<Copy>& uploads, std::vector<Copy>& from_tails);
  void start_uploads(std::vector<CachePolicy::Admission> admissions);
  void enter_arrivals();
  [[nodiscard]] std::vector<Trade> choose_trades() const;
  void start_trades(std::vector<Trade> trades);
  void finish_trades();
  void undo_trades();
  void await_copies();

  ExpertStore& store_;
  Backend& gpu_;
  std::vector<ExpertId> order_;
  size_t slot_bytes_;
  std::vector<std::byte*> addresses_;  // by slot
  CachePolicy policy_;
  std::vector<CachePolicy::Admission> in_flight_;
  std::vector<Trade> trading_;
  std::vector<std::pair<int, StagedTail>> tails_;  // of this step, by the expert's number
  uint64_t trades_ = 0;
  uint64_t admissions_ = 0;
  uint64_t spared_bytes_ = 0;
};

}  // namespace tandem
