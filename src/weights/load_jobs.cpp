#include "weights/load_jobs.h"

#include "base/log.h"

namespace tandem {

void Loading::add(const std::vector<LoadJob>& jobs) {
  for (const LoadJob& job : jobs) total_ += job.bytes;
}

void Loading::run(ThreadPool& pool, const std::vector<LoadJob>& jobs) {
  std::vector<ReadBuffer> buffers(pool.size());
  try {
    pool.parallel_for(static_cast<int>(jobs.size()), [&](int job, int worker) {
      if (failed_) return;
      jobs[job].run(buffers[worker]);
      note_done(jobs[job].bytes);
    });
  } catch (...) {
    failed_ = true;
    throw;
  }
}

void Loading::note_done(size_t bytes) {
  constexpr double kReportSeconds = 5;
  const std::lock_guard lock(mutex_);
  done_ += bytes;
  const double now = monotonic_seconds();
  if (done_ == total_) {
    log::info("Loaded {} of weights in {:.1f} s", log::bytes(total_), now - start_);
  } else if (now - reported_ > kReportSeconds) {
    reported_ = now;
    log::info("Loading weights: {} of {}, about {:.0f} s left", log::bytes(done_), log::bytes(total_),
              (now - start_) * static_cast<double>(total_ - done_) / static_cast<double>(done_));
  }
}

}  // namespace tandem
