#include "experts/tail_tuner.h"

#include <algorithm>

#include "base/clock.h"

namespace tandem {
namespace {

constexpr int kWarmUpSteps = 2;  // a level's first step captures its graph
constexpr int kTrialSteps = kWarmUpSteps + 2 * 7;
constexpr double kLeastGain = 0.005;
constexpr int kFirstRest = 32;
constexpr int kMostDoublings = 4;

}  // namespace

TailTuner::TailTuner(int level, int highest) : level_(std::min(level, highest)), highest_(highest) { start_trial(); }

void TailTuner::start_trial() {
  if (level_ + direction_ < 0 || level_ + direction_ > highest_) direction_ = -direction_;
  trial_step_ = 0;
  for (auto& observations : of_arm_) observations.clear();
}

void TailTuner::record(double seconds, double missed_bytes) {
  if (highest_ == 0) return;
  if (resting_ > 0) {
    --resting_;
    return;
  }
  if (trial_step_ >= kWarmUpSteps) of_arm_[trial_step_ % 2].push_back({seconds, missed_bytes});
  if (++trial_step_ < kTrialSteps) return;

  if (challenger_won()) {
    level_ += direction_;
    losses_ = 0;
  } else {
    direction_ = -direction_;
    if (++losses_ >= 2) resting_ = kFirstRest << std::min(losses_ - 2, kMostDoublings);
  }
  start_trial();
}

// Steps differ in how much they miss, so times are compared after taking out the cost of a missed byte. Medians keep
// a stray slow step from deciding.
bool TailTuner::challenger_won() const {
  std::vector<double> slopes;
  for (const auto& observations : of_arm_) {
    for (const Observation& a : observations) {
      for (const Observation& b : observations) {
        if (a.missed_bytes > b.missed_bytes)
          slopes.push_back((a.seconds - b.seconds) / (a.missed_bytes - b.missed_bytes));
      }
    }
  }
  const double per_byte = slopes.empty() ? 0 : median(slopes);
  const auto typical_seconds = [&](const std::vector<Observation>& observations) {
    std::vector<double> adjusted;
    adjusted.reserve(observations.size());
    for (const Observation& step : observations) {
      adjusted.push_back(step.seconds - per_byte * (step.missed_bytes - of_arm_[0][0].missed_bytes));
    }
    return median(adjusted);
  };
  return typical_seconds(of_arm_[0]) < typical_seconds(of_arm_[1]) * (1 - kLeastGain);
}

}  // namespace tandem
