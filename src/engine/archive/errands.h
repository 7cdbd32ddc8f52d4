#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace tandem {

// Lets other threads have something done on the engine's thread, between two steps.
class Errands {
 public:
  // `wake` tells that thread that any() holds.
  explicit Errands(std::function<void()> wake) : wake_(std::move(wake)) {}

  // Waits for the errand's result. It is false if the errand will never run.
  bool ask(const std::function<bool()>& errand);

  // The rest is for the engine's thread.
  [[nodiscard]] bool any() const;
  // Runs those that wait, or else the first to come within `seconds`. After an exception, call close().
  void run(double seconds);
  void close();

 private:
  struct Errand {
    const std::function<bool()>& run;
    bool done = false;
    bool result = false;
  };

  std::function<void()> wake_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Errand*> waiting_;  // each is on its asker's stack
  bool closed_ = false;
};

}  // namespace tandem
