#pragma once

#include <cstdlib>

#include "backend/gpu.h"

namespace tandem::test {

// TANDEM_TEST_PORTABLE runs the whole suite on the kernels that every supported GPU has.
inline Devices open_test_gpus(GpuOptions options, const GpuRanks& ranks) {
  options.portable = std::getenv("TANDEM_TEST_PORTABLE") != nullptr;
  return open_gpus(options, ranks);
}

inline std::unique_ptr<Backend> make_test_gpu(const GpuOptions& options) {
  return std::move(open_test_gpus(options, {}).backends.front());
}

}  // namespace tandem::test
