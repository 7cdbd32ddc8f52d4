#pragma once

#include <span>

#include "experts/cache_policy.h"
#include "experts/store.h"

namespace tandem {

// GPU slots that hold copies of the experts that decoding favours. Tables change only between steps: a slot leaves
// them before its upload starts, and joins them again at the first such moment after it has arrived. So no slot is
// written while it is read.
class ExpertCache {
 public:
  ExpertCache(ExpertStore& store, Backend& gpu, int slots);

  // Fills the free slots in the store's order, and waits for that.
  void fill();
  void clear();

  // For the picks of decode steps alone, so that a prompt does not displace what decoding needs.
  void note_picks(int layer, std::span<const Pick> picks);
  void end_step();

  [[nodiscard]] uint64_t admissions() const { return admissions_; }

 private:
  [[nodiscard]] std::byte* address_of(int slot) const { return memory_.get() + slot * slot_bytes_; }
  void start_uploads(std::vector<CachePolicy::Admission> admissions);
  void await_uploads();
  void enter_arrivals();

  ExpertStore& store_;
  Backend& gpu_;
  size_t slot_bytes_;
  Buffer memory_;
  CachePolicy policy_;
  std::vector<CachePolicy::Admission> in_flight_;
  uint64_t admissions_ = 0;
};

}  // namespace tandem
