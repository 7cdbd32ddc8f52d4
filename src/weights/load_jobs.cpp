#include "weights/load_jobs.h"

#include <algorithm>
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
  std::vector<std::vector<std::byte>> buffers(pool.size());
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

void read_packed(const MatrixSource& source, int first_row, int first_column, const Matrix& target,
                 std::vector<std::byte>& buffer, std::byte* destination) {
  // In pieces that are still in the core's cache when they are packed.
  constexpr size_t kPieceBytes = size_t{512} << 10;
  const int piece_rows =
      round_up<int>(kPieceBytes / published_row_bytes(source.format, source.columns) + 1, kFp8ScaleSpan);
  for (int done = 0; done < target.rows; done += piece_rows) {
    Matrix piece = target;
    piece.rows = std::min(piece_rows, target.rows - done);
    pack(source.read(first_row + done, piece.rows, buffer), first_column, piece, destination);
    destination += piece.bytes();
  }
}

}  // namespace tandem
