#include "experts/cache_policy.h"

#include <algorithm>
#include <utility>

#include "base/portable.h"

namespace tandem {
namespace {

// On a recorded trace these values and the lead miss 4% more often than admitting eagerly, with under half the uploads,
// and they keep random routing from churning.
constexpr float kHalfLifeSteps = 64;
constexpr int kMissesPerAdmission = 3;  // leaves most of the link and of RAM's bandwidth to the step itself

}  // namespace

CachePolicy::CachePolicy(int experts, int slots)
    : popularity_(experts, kHalfLifeSteps),
      last_picked_(experts),
      slot_of_(experts, -1),
      expert_in_(slots, -1),
      withdrawals_(slots) {
  clear();
}

void CachePolicy::note_pick(int expert, bool teaches) {
  last_picked_[expert] = step_;
  if (!teaches) return;
  popularity_.add(expert);
  if (!holds(expert)) missed_.push_back(expert);
}

// Of the experts that have slots and that this step has not picked, the least popular first.
std::vector<int> CachePolicy::coldest(size_t count) const {
  std::vector<int> experts = expert_in_;
  std::erase_if(experts, [&](int expert) { return expert < 0 || last_picked_[expert] == step_; });
  count = std::min(count, experts.size());
  std::ranges::partial_sort(experts, experts.begin() + static_cast<ptrdiff_t>(count), {},
                            [&](int expert) { return std::pair(score(expert), -slot_of_[expert]); });
  experts.resize(count);
  return experts;
}

// Gives slots to the first of `experts`, which are in descending order of score.
std::vector<CachePolicy::Admission> CachePolicy::place(std::span<const int> experts, float lead) {
  const std::vector<int> victims = experts.size() > free_slots_.size() ? coldest(experts.size()) : std::vector<int>();
  std::vector<Admission> admissions;
  for (auto victim = victims.begin(); const int expert : experts) {
    if (!free_slots_.empty()) {
      admissions.push_back(admit(expert));
    } else if (victim != victims.end() && score(expert) >= score(*victim) + lead) {
      admissions.push_back(assign(expert, slot_of_[*victim++]));
    } else {
      break;
    }
  }
  return admissions;
}

std::vector<CachePolicy::Admission> CachePolicy::end_step(const std::function<bool(int expert)>& may_admit) {
  popularity_.end_step();
  std::vector<int> candidates = std::exchange(missed_, {});
  std::erase_if(candidates, [&](int expert) { return holds(expert) || !may_admit(expert); });
  std::ranges::sort(candidates, std::greater{}, [&](int expert) { return std::pair(score(expert), expert); });
  candidates.erase(std::unique(candidates.begin(), candidates.end()), candidates.end());
  candidates.resize(ceil_div<size_t>(candidates.size(), kMissesPerAdmission));
  std::vector<Admission> admissions = place(candidates, kLeadInPicks);
  ++step_;
  return admissions;
}

void CachePolicy::end_step_without_admitting() {
  popularity_.end_step();
  ++step_;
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

std::vector<CachePolicy::Move> CachePolicy::withdraw(std::span<const int> slots) {
  std::vector<Move> moves;
  for (const int slot : slots) {
    if (const int expert = expert_in_[slot]; expert >= 0) {
      moves.push_back({withdraw_slot_of(expert), {expert, -1, -1}});
    } else {
      ++withdrawals_[slot];
    }
  }
  std::erase_if(free_slots_, [&](int slot) { return withdrawals_[slot] > 0; });
  std::ranges::stable_sort(moves, std::greater{}, [&](const Move& move) { return score(move.to.expert); });
  std::vector<int> experts(moves.size());
  std::ranges::transform(moves, experts.begin(), [](const Move& move) { return move.to.expert; });
  constexpr float kLeadToMove = 0.01F;  // a copy within the GPU costs next to nothing
  for (auto move = moves.begin(); const Admission& admission : place(experts, kLeadToMove)) (move++)->to = admission;
  return moves;
}

int CachePolicy::withdraw_slot_of(int expert) {
  const int slot = std::exchange(slot_of_[expert], -1);
  expert_in_[slot] = -1;
  ++withdrawals_[slot];
  return slot;
}

void CachePolicy::restore(int slot) {
  if (--withdrawals_[slot] == 0) free_slots_.push_back(slot);
}

float CachePolicy::lowest_score() const {
  const std::vector<int> experts = coldest(1);
  return experts.empty() ? -1 : score(experts.front());
}

std::vector<int> CachePolicy::clear() {
  std::vector<int> cached = expert_in_;
  std::erase(cached, -1);
  popularity_.clear();
  std::ranges::fill(slot_of_, -1);
  std::ranges::fill(expert_in_, -1);
  free_slots_.clear();
  for (int slot = static_cast<int>(expert_in_.size()) - 1; slot >= 0; --slot) {
    if (withdrawals_[slot] == 0) free_slots_.push_back(slot);
  }
  missed_.clear();
  return cached;
}

}  // namespace tandem
