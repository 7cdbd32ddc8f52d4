#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

namespace tandem {

// How often each expert has been picked, in counts that decay over the steps.
class Popularity {
 public:
  Popularity(int experts, float half_life_steps) : scores_(experts), growth_(std::exp2(1 / half_life_steps)) {}

  void add(int expert, float picks = 1) { scores_[expert] += picks * pick_weight_; }
  [[nodiscard]] float of(int expert) const { return scores_[expert] / pick_weight_; }
  [[nodiscard]] int size() const { return static_cast<int>(scores_.size()); }

  // Rather than shrinking every count at every step, new picks weigh more.
  void end_step() {
    pick_weight_ *= growth_;
    if (pick_weight_ < 1e6F) return;
    for (float& score : scores_) score /= pick_weight_;
    pick_weight_ = 1;
  }
  void clear() { std::ranges::fill(scores_, 0); }

 private:
  std::vector<float> scores_;
  float growth_;
  float pick_weight_ = 1;
};

}  // namespace tandem
