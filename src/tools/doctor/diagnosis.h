#pragma once

// Judges facts about a machine. It looks at nothing itself, so any machine can be tested.

#include <optional>
#include <string>
#include <vector>

#include "backend/gpu_facts.h"
#include "base/topology.h"
#include "engine/startup/rates.h"

namespace tandem {

struct PcieLink {
  int lanes = 0;
  int most_lanes = 0;
};

struct MachineFacts {
  GpuFacts cuda;
  bool nvidia_card = false;     // on the PCI bus, whatever the driver says
  std::vector<PcieLink> links;  // by GPU; zeros where it is not known

  std::string cpu_kernels;
  bool processor_has_amx = false;
  Machine usable;
  int online_processors = 0;
  int online_nodes = 1;
  int sockets = 1;
  bool numa_balancing = false;
  bool may_bind_memory = true;
  // Of trial pages that were placed as the experts' are. Nothing if the system does not say where they landed.
  std::optional<double> misplaced_share = 0;

  size_t total_ram = 0;
  size_t available_ram = 0;
  std::optional<size_t> container_ram_left;
  std::string huge_pages;                     // always, madvise or never; empty if the kernel has none
  std::optional<size_t> locked_memory_limit;  // nothing for no limit, here and below
  std::optional<size_t> address_space_limit;
  bool strict_overcommit = false;
  bool wsl = false;
  std::optional<size_t> pinning_cap;  // what a trial had pinned when the system refused more
  std::optional<std::string> http_obstacle;

  std::optional<MachineRates> rates;  // with the first GPU
  std::string rates_failure;
};

struct Finding {
  enum Verdict : uint8_t { kGood, kWarning, kFailure };

  Verdict verdict;
  const char* check;
  std::string text;
  std::string remedy;  // empty if it is good
};

std::vector<Finding> diagnose(const MachineFacts& facts);

}  // namespace tandem
