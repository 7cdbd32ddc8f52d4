#pragma once

// Which processors work, and for whom.

#include <optional>
#include <string>
#include <vector>

#include "base/topology.h"

namespace tandem {

// Workers that are near the same memory.
struct WorkerGroup {
  int node = 0;
  std::vector<int> processors;

  bool operator==(const WorkerGroup&) const = default;
};

using Workers = std::vector<WorkerGroup>;

// A group for each entry of `nodes`, or else for each node, as far as the threads go. The default is a thread for each
// core, and too many are clamped. Whole cores are used before their second threads, and spread over the last caches,
// each of which has its own path to memory on some processors.
Workers choose_workers(const Machine& machine, std::optional<int> threads, std::vector<int> nodes);

// Equal runs of them, so that a rank stays on as few nodes as it can. With fewer workers than ranks, some are shared.
std::vector<Workers> divide_workers(const Workers& workers, int ranks);

// "16 on node 0, 16 on node 1"
std::string describe(const Workers& workers);

}  // namespace tandem
