#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace tandem {

// A hardware thread that this process may run on.
struct Processor {
  int id = 0;  // the operating system's numbers
  int node = 0;
  bool first_of_core = true;
};

std::vector<Processor> usable_processors();

// The processor of each worker, pool by pool, with one pool for each entry of `nodes` (one in all if it is empty).
// Whole cores are used before their second threads. The default is a worker per core; too many are clamped.
std::vector<int> choose_workers(const std::vector<Processor>& processors, std::optional<int> threads,
                                const std::vector<int>& nodes);

// Both are best effort: a container may forbid them, and only speed depends on them.
void pin_current_thread(int processor);
void prefer_numa_node(void* memory, size_t bytes, int node);

}  // namespace tandem
