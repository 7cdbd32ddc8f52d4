#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <span>
#include <thread>
#include <vector>

#include "base/shard.h"
#include "base/workers.h"

namespace tandem {

// Pinned workers that spin between jobs and sleep when none has come for a while. The caller of a job is worker 0,
// and there is one caller at a time.
class ThreadPool {
 public:
  explicit ThreadPool(Workers groups);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int size() const { return static_cast<int>(workers_.size()); }
  [[nodiscard]] const Workers& groups() const { return groups_; }

  // Moves the calling thread to worker 0's processor.
  void pin_caller() const;

  // Gets sleeping workers spinning, ahead of a job that is known to be coming.
  void wake();

  // Calls body(task, worker) for each task in [0, count). Worker w starts on the w-th run of consecutive tasks and
  // then helps the others, its own group first, so a worker that is late or descheduled holds up no one. Rethrows the
  // first exception.
  template <class Body>
  void parallel_for(int count, const Body& body) {
    parallel_for(std::span<const int>(&count, 1), body);
  }

  // The same for tasks in parts, the i-th of which ends at ends[i]. If there is a part for each group, that group
  // starts on it.
  template <class Body>
  void parallel_for(std::span<const int> ends, const Body& body) {
    run(ends, &body,
        [](const void* context, int task, int worker) { (*static_cast<const Body*>(context))(task, worker); });
  }

 private:
  using Call = void (*)(const void* context, int task, int worker);

  struct alignas(128) Worker {
    std::atomic<int> next{0};
    int end = 0;
    alignas(64) std::atomic<bool> busy{false};
    Range group;  // its workers
  };

  void run(std::span<const int> ends, const void* context, Call call);
  void hand_out(Range tasks, Range workers);
  void drain(int worker);
  void serve(int worker);

  Workers groups_;
  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;

  alignas(128) std::atomic<uint32_t> epoch_{0};  // odd while a job is open
  const void* context_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
};

}  // namespace tandem
