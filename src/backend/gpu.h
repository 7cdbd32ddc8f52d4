#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/collectives.h"

namespace tandem {

// Keeps the driver from making one rank wait for another's kernels, which may be waiting for it. It must come before
// any other use of a GPU.
void expect_several_ranks();

// Why no GPU can be used, or nothing if one can.
std::optional<std::string> gpu_obstacle();

struct GpuOptions {
  bool graphs = true;
  double wait_seconds = 300;  // how long the GPU and the CPU wait for each other
  bool portable = false;      // only the kernels that every supported GPU runs
};

enum class GpuTransport : uint8_t { kAuto, kNccl, kHost };

struct GpuRanks {
  int count = 1;
  GpuTransport transport = GpuTransport::kAuto;
  bool share_one_gpu = false;
};

struct Devices {
  // Null if there is one rank and no transport was named. It must outlive the back ends, whose graphs refer to it.
  std::unique_ptr<Collectives> collectives;
  std::vector<std::unique_ptr<Backend>> backends;
};

// On the first visible GPUs, in order of their NUMA nodes. Throws if there are too few.
Devices open_gpus(const GpuOptions& options, const GpuRanks& ranks = {});

}  // namespace tandem
