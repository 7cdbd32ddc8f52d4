#pragma once

#include <algorithm>
#include <climits>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

namespace tandem {

// Stops a step on all ranks at the same layer. Otherwise one rank would wait for ever in a sum that another has
// skipped. Every rank calls stops() between layers. Once the condition holds, all stop at the first such point that
// none has passed yet.
class JointStop {
 public:
  // Without a condition, none stops. It is asked on the ranks' threads, by one at a time.
  JointStop(std::function<bool()> condition, int ranks) : condition_(std::move(condition)), reached_(ranks) {}

  // Once true for a rank, it stays so.
  bool stops(int rank) {
    if (!condition_) return false;
    const std::lock_guard lock(mutex_);
    if (stop_at_ == INT_MAX && condition_()) stop_at_ = std::ranges::max(reached_) + 1;
    return ++reached_[rank] >= stop_at_;
  }

 private:
  std::function<bool()> condition_;
  std::mutex mutex_;
  std::vector<int> reached_;
  int stop_at_ = INT_MAX;
};

}  // namespace tandem
