#pragma once

#include <span>

#include "experts/cache_policy.h"
#include "experts/store.h"

namespace tandem {

// Keeps copies of the experts that decoding picks most in spare GPU memory. It owns that memory, as slots of the
// largest expert's size. CachePolicy chooses the contents, and uploads run beside the decode steps.
//
// The store's tables change only between steps. A slot leaves them before its upload starts, and returns after the
// upload has arrived, so no slot is written while a kernel reads it.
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
