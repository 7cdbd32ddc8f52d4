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
  int cores_before = 0;   // its core's index among the usable cores of its L3 cache
  int speed = 0;          // higher for a faster kind of core
  bool is_aside = false;  // one of Intel's low-power cores, which lack the L3 cache that others have
};

struct Machine {
  std::vector<Processor> processors;
  std::optional<int> quota;  // how many of them a container may keep busy

  // The NUMA nodes of the processors, in ascending order.
  [[nodiscard]] std::vector<int> nodes() const;
};

// The processors that this process may use, unless hwloc's environment variables describe another machine.
Machine usable_machine();
// Counts that machine's nodes, also those with no usable processor.
int numa_node_count();
// From hwloc's notation, such as "pack:2 [numa] core:8 pu:2".
Machine synthetic_machine(const char* description);

// All are best effort: a container may forbid them, and only speed depends on them.
void pin_current_thread(int processor);
void unpin_current_thread();
// A thread inherits its creator's pinning. This moves it to all the other processors, if there are any.
void leave_inherited_processor();
void prefer_numa_node(void* memory, size_t bytes, int node);

}  // namespace tandem
