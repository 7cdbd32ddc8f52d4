#pragma once

#include <span>

#include "experts/cache_policy.h"
#include "experts/tail_split.h"

namespace tandem {

// Keeps copies of the experts that decoding picks most in spare GPU memory. It owns that memory, as slots of the
// largest expert's size. CachePolicy chooses the contents, and uploads run beside the decode steps.
//
// The GPU's tables change only between steps. An upload starts while the GPU finishes a step, into a slot that this
// step has not picked and that the next one's table lacks. The slot returns after the upload has arrived, so none is
// written while a kernel reads it.
class ExpertCache {
 public:
  ExpertCache(ExpertStore& store, Backend& gpu, int slots);

  // Fills the free slots in the store's order, and waits for that.
  void fill();
  void clear();

  // For every pick of a short step. A prompt's do not teach, so that it does not displace what decoding needs.
  void note_pick(ExpertId id, bool teaches);
  // What a miss has brought over need not cross the link again if the expert is admitted.
  void note_tail(ExpertId id, StagedTail tail);
  // When the CPU has done its part of that step.
  void end_step();

  [[nodiscard]] uint64_t admissions() const { return admissions_; }
  // Of the admitted bytes, those that came from tails.
  [[nodiscard]] uint64_t spared_bytes() const { return spared_bytes_; }

 private:
  [[nodiscard]] std::byte* address_of(int slot) const { return memory_.get() + slot * slot_bytes_; }
  void add_copies(int number, std::byte* slot, std::vector<Copy>& uploads, std::vector<Copy>& from_tails);
  void start_uploads(std::vector<CachePolicy::Admission> admissions);
  void await_uploads();
  void enter_arrivals();

  ExpertStore& store_;
  Backend& gpu_;
  size_t slot_bytes_;
  Buffer memory_;
  CachePolicy policy_;
  std::vector<CachePolicy::Admission> in_flight_;
  std::vector<std::pair<int, StagedTail>> tails_;  // of this step, by the expert's number
  uint64_t admissions_ = 0;
  uint64_t spared_bytes_ = 0;
};

}  // namespace tandem
