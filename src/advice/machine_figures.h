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
#include "formats/panels.h"

namespace tandem {

// In bytes, and bytes or operations a second.
struct MachineDescription {
  std::optional<double> ram;
  std::optional<double> ram_read;
  std::optional<int> cores;
  std::optional<int> sockets;  // divides the cores
  // Of each GPU. The others need the first.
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

// Of each one.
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
  Figure ram;       // that a server may take
  Figure ram_read;  // by all cores together
  double both_pipes = 0;
  std::map<Format, cpu::ProductRates> worker;  // for each of the shapes' formats
  std::optional<GpuFigures> gpu;
};

// A described GPU, with ordinary figures for what is left out.
GpuFigures describe_gpu(const MachineDescription& description, const EngineOptions& options);

// A matrix of each format.
using Shapes = std::map<Format, Matrix>;

// Measures the parts that are not described, which takes a few seconds.
MachineFigures survey_machine(const MachineDescription& description, const EngineOptions& options,
                              const Shapes& shapes);

}  // namespace tandem
