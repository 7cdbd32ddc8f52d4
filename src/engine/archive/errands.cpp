#include "engine/archive/errands.h"

#include <chrono>
#include <utility>

namespace tandem {

bool Errands::ask(const std::function<bool()>& errand) {
  Errand own{errand};
  std::unique_lock lock(mutex_);
  if (closed_) return false;
  waiting_.push_back(&own);
  changed_.notify_all();
  lock.unlock();
  wake_();
  lock.lock();
  changed_.wait(lock, [&] { return own.done || closed_; });
  return own.result;
}

bool Errands::any() const {
  const std::lock_guard lock(mutex_);
  return !waiting_.empty();
}

void Errands::run(double seconds) {
  std::unique_lock lock(mutex_);
  if (seconds > 0) changed_.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return !waiting_.empty(); });
  for (Errand* errand : std::exchange(waiting_, {})) {
    lock.unlock();
    const bool result = errand->run();
    lock.lock();
    errand->result = result;
    errand->done = true;
    changed_.notify_all();
  }
}

void Errands::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  waiting_.clear();
  changed_.notify_all();
}

}  // namespace tandem
