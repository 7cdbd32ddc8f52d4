#pragma once

#include <algorithm>
#include <atomic>
#include <climits>
#include <mutex>
#include <vector>

namespace tandem {

// Cancels a step on all ranks at the same layer. Otherwise one rank would wait for ever in a sum that another has
// skipped. Every rank calls stops() between layers. Once the flag is set, all stop at the first such point that none
// has passed yet.
class JointStop {
 public:
  // Without a flag, none stops.
  JointStop(const std::atomic<bool>* flag, int ranks) : flag_(flag), reached_(ranks) {}

  // Once true for a rank, it stays so.
  bool stops(int rank) {
    if (flag_ == nullptr) return false;
    const std::lock_guard lock(mutex_);
    if (stop_at_ == INT_MAX && *flag_) stop_at_ = std::ranges::max(reached_) + 1;
    return ++reached_[rank] >= stop_at_;
  }

 private:
  const std::atomic<bool>* flag_;
  std::mutex mutex_;
  std::vector<int> reached_;
  int stop_at_ = INT_MAX;
};

}  // namespace tandem
