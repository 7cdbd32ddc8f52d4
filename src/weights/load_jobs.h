#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "base/clock.h"
#include "base/thread_pool.h"
#include "weights/source.h"

namespace tandem {

// A piece of loading that is independent of the others. It may use `buffer` for whatever it reads.
struct LoadJob {
  size_t bytes = 0;
  std::function<void(ReadBuffer& buffer)> run;
};

// Runs the jobs of every rank, with one account of their progress in the log. A failure ends them all.
class Loading {
 public:
  // Counts them, before any run.
  void add(const std::vector<LoadJob>& jobs);
  // Safe from several threads, each with its own pool.
  void run(ThreadPool& pool, const std::vector<LoadJob>& jobs);

 private:
  void note_done(size_t bytes);

  size_t total_ = 0;
  size_t done_ = 0;
  double start_ = monotonic_seconds();
  double reported_ = start_;
  std::atomic<bool> failed_{false};
  std::mutex mutex_;
};

}  // namespace tandem
