#include "base/blocking_pool.h"

#include <utility>

namespace tandem {

BlockingPool::BlockingPool(int threads) {
  for (int i = 0; i < threads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) {
      std::unique_lock lock(mutex_);
      while (started_.wait(lock, stop, [&] { return next_ < count_; })) work(lock);
    });
  }
}

// Waking a thread takes microseconds, so the caller wakes only one, and each of those two more.
void BlockingPool::start(int count, std::function<void(int)> task) {
  std::unique_lock lock(mutex_);
  task_ = std::move(task);
  count_ = count;
  next_ = 0;
  failure_ = nullptr;
  lock.unlock();
  started_.notify_one();
}

void BlockingPool::work(std::unique_lock<std::mutex>& lock) {
  ++busy_;
  lock.unlock();
  for (int i = 1; i <= 2 && next_ + i < count_; ++i) started_.notify_one();
  try {
    for (int index = next_++; index < count_; index = next_++) task_(index);
    lock.lock();
  } catch (...) {
    lock.lock();
    next_ = count_;
    if (!failure_) failure_ = std::current_exception();
  }
  if (--busy_ == 0) idle_.notify_one();
}

void BlockingPool::await() {
  std::unique_lock lock(mutex_);
  if (next_ < count_) work(lock);
  idle_.wait(lock, [&] { return busy_ == 0; });
  if (failure_) std::rethrow_exception(failure_);
}

void BlockingPool::drop_tasks() {
  std::unique_lock lock(mutex_);
  next_ = count_;
  idle_.wait(lock, [&] { return busy_ == 0; });
}

}  // namespace tandem
