#pragma once

#include <algorithm>
#include <deque>
#include <map>
#include <vector>

namespace tandem {

// The median of the latest values.
class RecentMedian {
 public:
  static constexpr size_t kCount = 15;

  void add(double value) {
    values_.push_back(value);
    if (values_.size() > kCount) values_.pop_front();
    std::vector<double> sorted(values_.begin(), values_.end());
    std::ranges::sort(sorted);
    median_ = sorted[(sorted.size() - 1) / 2];
  }
  [[nodiscard]] size_t size() const { return values_.size(); }
  [[nodiscard]] double value() const { return median_; }

 private:
  std::deque<double> values_;
  double median_ = 0;
};

// What drafts cost, as shares of a step without any. A step's time drifts with its context and its misses, so the cost
// of a row is learnt only from neighbouring steps that differ in their drafts.
class DraftCosts {
 public:
  void record_step(int streams, int drafts, double seconds);
  // A step that holds more than streams and their drafts.
  void record_other_step() { last_ = {}; }
  // A pass of the head that drafts, right after a recorded step.
  void record_head_pass(double seconds);

  [[nodiscard]] double row(int streams) const;
  [[nodiscard]] double head_pass(int streams) const;
  [[nodiscard]] bool knows_row(int streams) const;

 private:
  struct Step {
    int streams = 0;
    int drafts = 0;
    double seconds = 0;
  };
  struct Shares {
    RecentMedian whole_round;  // of a draft for each stream
    RecentMedian head_pass;
  };

  [[nodiscard]] const Shares& shares_of(int streams) const;

  Step last_;
  std::map<unsigned, Shares> shares_;  // by streams, rounded up to a power of two
};

// One round's expected tokens and time. A draft is worth checking while it raises their ratio.
class RoundBudget {
 public:
  RoundBudget(int streams, double row_cost) : tokens_(streams), row_cost_(row_cost) {}

  // `chance` is that of being accepted with all before it, and `drafting` what it would still cost to make.
  [[nodiscard]] bool is_worth(double chance, double drafting = 0) const {
    constexpr double kMargin = 1.1;  // the estimates are rough, and a tie gains nothing
    return chance * time_ > kMargin * (row_cost_ + drafting) * tokens_;
  }
  void add_draft(double chance) {
    tokens_ += chance;
    time_ += row_cost_;
  }
  [[nodiscard]] double speed() const { return tokens_ / time_; }
  void add_time(double share) { time_ += share; }

 private:
  double tokens_;
  double time_ = 1;
  double row_cost_;
};

}  // namespace tandem
