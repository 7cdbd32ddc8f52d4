#pragma once

#include <cstdlib>

#include "backend/gpu.h"

namespace tandem::test {

// TANDEM_TEST_PORTABLE runs the whole suite on the kernels that every supported GPU has.
inline std::unique_ptr<Backend> make_test_gpu(GpuOptions options) {
  options.portable = std::getenv("TANDEM_TEST_PORTABLE") != nullptr;
  return make_gpu_backend(options);
}

}  // namespace tandem::test
