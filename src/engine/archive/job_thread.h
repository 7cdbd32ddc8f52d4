#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace tandem {

// Runs jobs in order, on a thread of its own. Destroying it waits for the current one, and drops the others.
class JobThread {
 public:
  JobThread() : thread_([this](const std::stop_token& stop) { work(stop); }) {}

  // The job must not throw.
  void add(std::function<void()> job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    added_.notify_one();
  }

  // Including the current one.
  [[nodiscard]] size_t unfinished() const {
    const std::lock_guard lock(mutex_);
    return jobs_.size();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (added_.wait(lock, stop, [&] { return !jobs_.empty(); }) && !stop.stop_requested()) {
      const std::function<void()>& job = jobs_.front();
      lock.unlock();
      job();
      lock.lock();
      jobs_.pop_front();
    }
  }

  mutable std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<std::function<void()>> jobs_;
  std::jthread thread_;
};

}  // namespace tandem
