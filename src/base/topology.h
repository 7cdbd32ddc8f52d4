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
  int cores_before = 0;  // usable ones that share its last cache
};

struct Machine {
  std::vector<Processor> processors;
  std::optional<int> quota;  // how many of them a container may keep busy

  // Those that have any of the processors, in order.
  [[nodiscard]] std::vector<int> nodes() const;
};

// This one, unless hwloc's environment variables describe another.
Machine usable_machine();
// Of that machine, with those that have none of its processors.
int numa_node_count();
// From hwloc's notation, such as "pack:2 [numa] core:8 pu:2".
Machine synthetic_machine(const char* description);

// All are best effort: a container may forbid them, and only speed depends on them.
void pin_current_thread(int processor);
void unpin_current_thread();
// For a thread that a pinned one has started: any processor but that one's, if there is another.
void leave_inherited_processor();
void prefer_numa_node(void* memory, size_t bytes, int node);

}  // namespace tandem
