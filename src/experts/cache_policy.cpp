#include "experts/cache_policy.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "base/portable.h"

namespace tandem {
namespace {

// An upload costs about what a miss does, so a newcomer must lead by a few picks. On a recorded trace these values
// miss 4% more often than admitting eagerly, with under half the uploads, and they keep random routing from churning.
constexpr float kHalfLifeSteps = 64;
constexpr float kLeadInPicks = 2.5F;
constexpr int kMissesPerAdmission = 3;  // leaves most of the link and of RAM's bandwidth to the step itself

}  // namespace

CachePolicy::CachePolicy(int experts, int slots)
    : scores_(experts), last_picked_(experts), slot_of_(experts, -1), expert_in_(slots, -1) {
  clear();
}

void CachePolicy::note_pick(int expert, bool teaches) {
  last_picked_[expert] = step_;
  if (!teaches) return;
  scores_[expert] += pick_weight_;
  if (slot_of_[expert] < 0) missed_.push_back(expert);
}

std::vector<CachePolicy::Admission> CachePolicy::end_step(bool may_admit) {
  pick_weight_ *= std::exp2(1 / kHalfLifeSteps);
  if (pick_weight_ > 1e6F) {
    for (float& score : scores_) score /= pick_weight_;
    pick_weight_ = 1;
  }
  const int64_t step = step_++;
  std::vector<int> candidates = std::exchange(missed_, {});
  std::erase_if(candidates, [&](int expert) { return slot_of_[expert] >= 0; });  // it may have come in since
  std::vector<Admission> admissions;
  if (!may_admit || expert_in_.empty()) return admissions;

  std::ranges::sort(candidates, std::greater{}, [&](int expert) { return std::pair(scores_[expert], expert); });
  candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
  candidates.resize(ceil_div<size_t>(candidates.size(), kMissesPerAdmission));
  for (const int expert : candidates) {
    if (!free_slots_.empty()) {
      admissions.push_back(admit(expert));
      continue;
    }
    const auto worth = [&](int cached) { return last_picked_[cached] == step ? INFINITY : scores_[cached]; };
    const auto victim = std::ranges::min_element(expert_in_, {}, worth);
    if (scores_[expert] < worth(*victim) + kLeadInPicks * pick_weight_) break;
    admissions.push_back(assign(expert, static_cast<int>(victim - expert_in_.begin())));
  }
  return admissions;
}

CachePolicy::Admission CachePolicy::admit(int expert) {
  const int slot = free_slots_.back();
  free_slots_.pop_back();
  return assign(expert, slot);
}

CachePolicy::Admission CachePolicy::assign(int expert, int slot) {
  const int evicted = std::exchange(expert_in_[slot], expert);
  if (evicted >= 0) slot_of_[evicted] = -1;
  slot_of_[expert] = slot;
  return {expert, slot, evicted};
}

std::vector<int> CachePolicy::clear() {
  std::vector<int> cached = expert_in_;
  std::erase(cached, -1);
  std::ranges::fill(scores_, 0);
  std::ranges::fill(slot_of_, -1);
  std::ranges::fill(expert_in_, -1);
  free_slots_.resize(expert_in_.size());
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  missed_.clear();
  return cached;
}

}  // namespace tandem
