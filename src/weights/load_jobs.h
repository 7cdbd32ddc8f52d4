#pragma once

#include <functional>
#include <vector>

#include "base/thread_pool.h"
#include "weights/source.h"

namespace tandem {

// A piece of loading that is independent of the others. It may use `buffer` for whatever it reads.
struct LoadJob {
  size_t bytes = 0;
  std::function<void(std::vector<std::byte>& buffer)> run;
};

// Runs them on all workers, and logs progress.
void run_load_jobs(ThreadPool& pool, const std::vector<LoadJob>& jobs);

// Reads the part of `source` that starts at (first_row, first_column), both multiples of 128, and has the shape of
// `target`, and packs it.
void read_packed(const MatrixSource& source, int first_row, int first_column, const Matrix& target,
                 std::vector<std::byte>& buffer, std::byte* destination);

}  // namespace tandem
