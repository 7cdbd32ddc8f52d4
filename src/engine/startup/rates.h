#pragma once

#include <optional>

#include "engine/startup/hardware.h"

namespace tandem {

// Measured bandwidths and arithmetic rates, summed over all ranks.
struct MachineRates {
  Ceilings cpu;
  std::optional<Ceilings> gpu;
  double both_pipes = 0;       // RAM reads by the CPU and uploads, at once
  std::optional<double> disk;  // the caller's to fill in, if any expert is there
};

// The GPUs must have reserved their scratch memory. Leaves the calling thread pinned as worker 0.
MachineRates measure_machine(Hardware& hardware, Format format, Probe probe);
// The same for hardware that runs no model.
MachineRates measure_bare_machine(Hardware& hardware, Format format);

}  // namespace tandem
