#include "weights/load_jobs.h"

#include <mutex>

#include "base/clock.h"
#include "base/log.h"

namespace tandem {

void run_load_jobs(ThreadPool& pool, const std::vector<LoadJob>& jobs) {
  constexpr double kReportSeconds = 5;
  size_t total = 0;
  for (const LoadJob& job : jobs) total += job.bytes;
  const double start = monotonic_seconds();
  double reported = start;
  size_t done = 0;
  std::mutex progress;
  std::vector<ReadBuffer> buffers(pool.size());
  pool.parallel_for(static_cast<int>(jobs.size()), [&](int job, int worker) {
    jobs[job].run(buffers[worker]);
    const std::lock_guard lock(progress);
    done += jobs[job].bytes;
    if (const double now = monotonic_seconds(); now - reported > kReportSeconds) {
      reported = now;
      log::info("Loading weights: {} of {}, about {:.0f} s left", log::bytes(done), log::bytes(total),
                (now - start) * static_cast<double>(total - done) / static_cast<double>(done));
    }
  });
  log::info("Loaded {} of weights in {:.1f} s", log::bytes(total), monotonic_seconds() - start);
}

}  // namespace tandem
