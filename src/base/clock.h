#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

namespace tandem {

inline double monotonic_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// Runs `work` once to warm up, then `runs` times.
template <class Work>
double median_seconds(int runs, const Work& work) {
  work();
  std::vector<double> times;
  for (int run = 0; run < runs; ++run) {
    const double start = monotonic_seconds();
    work();
    times.push_back(monotonic_seconds() - start);
  }
  return median(times);
}

}  // namespace tandem
