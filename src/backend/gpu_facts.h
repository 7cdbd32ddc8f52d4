#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/gpu_kernels.h"

namespace tandem {

struct GpuFact {
  std::string name;
  ComputeCapability capability;
  std::string pci_address;  // as sysfs spells it
  size_t total_bytes = 0;
  size_t free_bytes = 0;
  std::optional<ComputeCapability> compiled_for;  // nothing if this build's kernels do not load on it
  std::string failure;                            // why they do not
};

// CUDA's versions are 1000 * major + 10 * minor, or 0 for none.
struct GpuFacts {
  int built_with = 0;
  int driver = 0;
  std::string failure;  // why the driver lists no GPU
  std::vector<GpuFact> gpus;
  std::optional<std::string> nccl_obstacle;  // only with several GPUs
};

// Whether a graph can record a kernel that starts while the one before it finishes (programmatic dependent launch).
constexpr bool graphs_allow_overlap(int runtime, int driver) { return runtime >= 12030 && driver >= 12030; }

int visible_gpus();
// Opens every visible GPU, and throws nothing.
GpuFacts gather_gpu_facts();

}  // namespace tandem
