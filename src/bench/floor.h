#pragma once

#include <optional>

#include "bench/workload.h"

namespace tandem {

struct MachineRates {
  Ceilings cpu;
  std::optional<Ceilings> gpu;
  double both_pipes = 0;  // RAM reads by the CPU and uploads, at once
};

// Leaves the calling thread pinned as worker 0.
MachineRates measure_machine(Instance& instance);

// The least time that the work could take: reading its matrices, or their arithmetic if that takes longer.
double floor_seconds(Instance& instance, const MachineRates& rates, const Usage& usage);

}  // namespace tandem
