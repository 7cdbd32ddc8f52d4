#pragma once

// Chooses the processors that worker threads are pinned to, and divides them between the ranks.

#include <optional>
#include <string>
#include <vector>

#include "base/topology.h"

namespace tandem {

// The workers of one NUMA node, by the ids of the processors that they are pinned to.
struct WorkerGroup {
  int node = 0;
  std::vector<int> processors;

  bool operator==(const WorkerGroup&) const = default;
};

using Workers = std::vector<WorkerGroup>;

// Spreads `threads` workers evenly over `nodes`, or over all nodes if that is empty. The default is one for each core,
// and too many are clamped. Every core gets a worker before any gets a second. Within a node they are spread over the
// L3 caches, as on some processors each has its own path to memory.
Workers choose_workers(const Machine& machine, std::optional<int> threads, std::vector<int> nodes);

// Gives each rank an equal run of consecutive workers, so that it stays on as few nodes as it can. With fewer workers
// than ranks, some are shared.
std::vector<Workers> divide_workers(const Workers& workers, int ranks);

// "16 on node 0, 16 on node 1"
std::string describe(const Workers& workers);

}  // namespace tandem
