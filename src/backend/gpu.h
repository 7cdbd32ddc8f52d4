#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace tandem {

// Why no GPU can be used, or nothing if one can.
std::optional<std::string> gpu_obstacle();

struct GpuOptions {
  bool graphs = true;
  double wait_seconds = 300;  // how long the GPU and the CPU wait for each other
  bool portable = false;      // only the kernels that every supported GPU runs
};

// On the first visible GPU.
std::unique_ptr<Backend> make_gpu_backend(const GpuOptions& options);

}  // namespace tandem
