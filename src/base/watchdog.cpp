#include "base/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/clock.h"

namespace tandem {

Watchdog::Watchdog(double limit_seconds, std::function<void()> expired)
    : thread_([this, limit_seconds, expired = std::move(expired)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any never;
        const std::chrono::duration<double> period(std::min(1.0, limit_seconds / 2));
        while (!never.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
          if (seconds() > limit_seconds) return expired();
        }
      }) {}

void Watchdog::watch(const std::function<void()>& work) {
  started_ = monotonic_seconds();
  try {
    work();
  } catch (...) {
    started_ = INFINITY;
    throw;
  }
  started_ = INFINITY;
}

double Watchdog::seconds() const { return std::max(0.0, monotonic_seconds() - started_); }

}  // namespace tandem
