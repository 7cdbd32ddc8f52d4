#pragma once

// What a plan needs to know of a machine: this one, or one that flags describe.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "backend/cpu/ceilings.h"
#include "backend/gpu_kernels.h"
#include "base/topology.h"
#include "engine/options.h"
#include "formats/packed_layout.h"

namespace tandem {

// What plan's flags say of another machine. Sizes are in bytes, and rates in bytes or operations a second.
struct MachineDescription {
  std::optional<double> ram;
  std::optional<double> ram_read;
  std::optional<int> cores;
  std::optional<int> sockets;  // divides the cores
  // Of one GPU. The later figures may be given only together with its memory.
  std::optional<double> gpu_memory;
  std::optional<double> gpu_read;
  std::optional<double> upload;
  std::optional<double> gpu_operations;
  std::optional<ComputeCapability> capability;
};

struct Figure {
  enum Source : uint8_t { kMeasured, kGiven, kAssumed };

  double value = 0;
  Source source = kMeasured;
};

// The figures of one GPU. All GPUs are taken to be alike.
struct GpuFigures {
  std::string description;
  int count = 1;
  Figure memory;
  std::vector<size_t> free_bytes;  // by rank; the last stands for any more
  Figure read;
  Figure upload;
  Figure operations;
};

struct MachineFigures {
  Machine processors;
  std::string cpu_kernels;
  Figure ram;       // free for a server
  Figure ram_read;  // by all cores together
  double both_pipes = 0;
  Figure disk_read{3e9, Figure::kAssumed};     // about a PCIe 3 SSD's
  std::map<Format, cpu::ProductRates> worker;  // for each of the shapes' formats
  std::optional<GpuFigures> gpu;
};

// A described GPU, with ordinary figures for what is left out.
GpuFigures describe_gpu(const MachineDescription& description, const EngineOptions& options);

// For each of the model's formats, a matrix on which to time the CPU's kernels.
using Shapes = std::map<Format, Matrix>;

// Measures the parts that are not described, which takes a few seconds.
MachineFigures survey_machine(const MachineDescription& description, const EngineOptions& options,
                              const Shapes& shapes);

}  // namespace tandem
