#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace tandem {

// Threads for tasks that mostly wait, such as reads from a disk. Unlike ThreadPool's they sleep and are not pinned, and
// the caller goes on meanwhile. There is one caller at a time.
class BlockingPool {
 public:
  explicit BlockingPool(int threads);
  ~BlockingPool() { drop_tasks(); }

  // Starts task(index) for each index in [0, count). Earlier tasks must have been awaited or dropped.
  void start(int count, std::function<void(int)> task);
  // Helps with the tasks until all are done, and rethrows the first exception.
  void await();
  // Waits only for those that have begun.
  void drop_tasks();

 private:
  void work(std::unique_lock<std::mutex>& lock);

  std::mutex mutex_;
  std::condition_variable_any started_;
  std::condition_variable idle_;
  std::function<void(int)> task_;
  int count_ = 0;
  std::atomic<int> next_{0};
  int busy_ = 0;
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace tandem
