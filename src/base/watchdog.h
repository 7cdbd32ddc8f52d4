#pragma once

#include <atomic>
#include <cmath>
#include <functional>
#include <thread>

namespace tandem {

// Calls `expired` when the work that was given to watch() runs for longer than the limit.
class Watchdog {
 public:
  // `expired` runs on a thread of its own, once at most.
  Watchdog(double limit_seconds, std::function<void()> expired);

  void watch(const std::function<void()>& work);
  // How long the current work has run, or 0. From any thread.
  [[nodiscard]] double seconds() const;

 private:
  std::atomic<double> started_{INFINITY};
  std::jthread thread_;
};

}  // namespace tandem
