#include "experts/split_tuner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/clock.h"

namespace tandem {
namespace {

constexpr int kWarmUpSteps = 2;  // a choice's first step may capture its graph
// A trial is judged after this many steps of each arm, and goes on for as many again while its result is in doubt.
constexpr int kRoundSteps = 7;
constexpr int kMostRounds = 3;
constexpr double kLeastGain = 0.005;
constexpr int kFirstRest = 128;
constexpr int kMostDoublings = 3;

// The last stops guessing at once, as a little of it may be no better than much.
constexpr SplitChoice kDirections[] = {{-1, 0}, {1, 0}, {0, 1}, {0, -1}, {0, -SplitChoice::kMostDepth}};
constexpr int kDirectionCount = std::size(kDirections);

}  // namespace

SplitTuner::SplitTuner(SplitChoice first, SplitChoice lowest, SplitChoice highest)
    : lowest_(lowest),
      highest_(highest),
      current_{std::clamp(first.level, lowest.level, highest.level),
               std::clamp(first.depth, lowest.depth, highest.depth)} {
  start_trial();
}

SplitChoice SplitTuner::neighbour(int direction) const {
  const int level = std::clamp(current_.level + kDirections[direction].level, lowest_.level, highest_.level);
  const int deepest = level > 0 ? highest_.depth : std::clamp(1, lowest_.depth, highest_.depth);
  return {level, std::clamp(current_.depth + kDirections[direction].depth, lowest_.depth, deepest)};
}

void SplitTuner::count_loss() {
  direction_ = (direction_ + 1) % kDirectionCount;
  if (++losses_ % kDirectionCount == 0)
    resting_ = kFirstRest << std::min(losses_ / kDirectionCount - 1, kMostDoublings);
}

void SplitTuner::start_trial() {
  for (int tried = 0; tried < kDirectionCount && neighbour(direction_) == current_; ++tried) count_loss();
  challenger_ = neighbour(direction_);
  trial_step_ = 0;
  for (auto& observations : of_arm_) observations.clear();
}

bool SplitTuner::takes_part(int rows) {
  constexpr int kMostVotes = 16;
  if (rows != usual_rows_ && votes_ > 0) {
    --votes_;
    return false;
  }
  votes_ = std::exchange(usual_rows_, rows) == rows ? std::min(votes_ + 1, kMostVotes) : kMostVotes / 2;
  return true;
}

void SplitTuner::record(double seconds, double missed_bytes) {
  if (challenger_ == current_) return;
  if (resting_ > 0) {
    --resting_;
    return;
  }
  if (trial_step_ >= kWarmUpSteps) of_arm_[trial_step_ % 2].push_back({seconds, missed_bytes});
  const int observed = ++trial_step_ - kWarmUpSteps;
  if (observed <= 0 || observed % (2 * kRoundSteps) != 0) return;

  const auto [gain, error] = measure_gain();
  const bool is_last = observed == 2 * kRoundSteps * kMostRounds;
  if (gain > std::max(kLeastGain, (is_last ? 1 : 2) * error)) {
    current_ = challenger_;
    losses_ = 0;
  } else if (is_last || gain < kLeastGain - error) {
    count_loss();
  } else {
    return;
  }
  start_trial();
}

// Steps differ in how much they miss, so times are compared after taking out the cost of a missed byte. Medians keep
// a stray slow step from deciding.
SplitTuner::Gain SplitTuner::measure_gain() const {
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
  std::vector<double> deviations;
  const auto typical_seconds = [&](const std::vector<Observation>& observations) {
    std::vector<double> adjusted;
    adjusted.reserve(observations.size());
    for (const Observation& step : observations)
      adjusted.push_back(step.seconds - per_byte * (step.missed_bytes - of_arm_[0][0].missed_bytes));
    const double typical = median(adjusted);
    for (const double seconds : adjusted) deviations.push_back(std::abs(seconds - typical));
    return typical;
  };
  const double challenger = typical_seconds(of_arm_[0]);
  const double current = typical_seconds(of_arm_[1]);
  // From the median deviation to the standard error of a difference of two medians, for normal noise.
  constexpr double kErrorPerDeviation = 2.6;
  const double error = kErrorPerDeviation * median(deviations) / std::sqrt(static_cast<double>(of_arm_[0].size()));
  return {1 - challenger / current, error / current};
}

}  // namespace tandem
