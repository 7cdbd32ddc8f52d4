#pragma once

#include <functional>
#include <vector>

#include "base/thread_pool.h"
#include "weights/source.h"

namespace tandem {

// A piece of loading that is independent of the others. It may use `buffer` for whatever it reads.
struct LoadJob {
  size_t bytes = 0;
  std::function<void(ReadBuffer& buffer)> run;
};

// Runs them on all workers, and logs progress.
void run_load_jobs(ThreadPool& pool, const std::vector<LoadJob>& jobs);

}  // namespace tandem
