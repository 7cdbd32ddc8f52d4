#include "base/topology.h"

#include <hwloc.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "base/cgroup.h"
#include "base/error.h"

namespace tandem {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

Bitmap empty_bitmap() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

Bitmap bitmap_of(int index) {
  Bitmap bitmap = empty_bitmap();
  hwloc_bitmap_set(bitmap.get(), index);
  return bitmap;
}

hwloc_topology_t machine() {
  static hwloc_topology* const topology = [] {
    hwloc_topology_t loaded = nullptr;
    if (hwloc_topology_init(&loaded) != 0 || hwloc_topology_load(loaded) != 0) {
      fail("cannot read the processor topology; check that /sys and /proc are mounted");
    }
    return loaded;
  }();
  return topology;
}

std::vector<Processor> processors_of(hwloc_topology_t topology) {
  const Bitmap allowed = empty_bitmap();
  if (hwloc_get_cpubind(topology, allowed.get(), HWLOC_CPUBIND_PROCESS) != 0) hwloc_bitmap_fill(allowed.get());
  std::vector<Processor> processors;
  std::map<hwloc_obj_t, int> cores_under;
  hwloc_obj_t previous_core = nullptr;
  for (int index = 0; index < hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PU); ++index) {
    hwloc_obj_t unit = hwloc_get_obj_by_type(topology, HWLOC_OBJ_PU, index);
    if (hwloc_bitmap_isset(allowed.get(), unit->os_index) == 0) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, unit);
    const bool first_of_core = core == nullptr || core != previous_core;
    hwloc_obj_t cache = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_L3CACHE, unit);
    int& cores = cores_under[cache];
    cores += first_of_core ? 1 : 0;
    processors.push_back({.id = static_cast<int>(unit->os_index),
                          .node = std::max(0, hwloc_bitmap_first(unit->nodeset)),
                          .first_of_core = first_of_core,
                          .cores_before = cores - 1,
                          .speed = std::max(0, hwloc_cpukinds_get_by_cpuset(topology, unit->cpuset, 0)),
                          .is_aside = cache == nullptr && hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_L3CACHE) > 0});
    previous_core = core;
  }
  return processors;
}

}  // namespace

std::vector<int> Machine::nodes() const {
  std::set<int> distinct;
  for (const Processor& processor : processors) distinct.insert(processor.node);
  return {distinct.begin(), distinct.end()};
}

Machine usable_machine() {
  return {processors_of(machine()),
          hwloc_topology_is_thissystem(machine()) != 0 ? container_processors() : std::nullopt};
}

int numa_node_count() { return hwloc_get_nbobjs_by_type(machine(), HWLOC_OBJ_NUMANODE); }

Machine synthetic_machine(const char* description) {
  hwloc_topology_t topology = nullptr;
  ensure(hwloc_topology_init(&topology) == 0, "hwloc starts");
  const std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> owner(topology, hwloc_topology_destroy);
  if (hwloc_topology_set_synthetic(topology, description) != 0 || hwloc_topology_load(topology) != 0) {
    fail("'{}' describes no machine; write it like 'pack:2 [numa] core:8 pu:2'", description);
  }
  return {processors_of(topology)};
}

void pin_current_thread(int processor) {
  hwloc_set_cpubind(machine(), bitmap_of(processor).get(), HWLOC_CPUBIND_THREAD);
}

// Copies the main thread's affinity, which a server never narrows.
void unpin_current_thread() {
  cpu_set_t allowed;
  if (sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

void leave_inherited_processor() {
  cpu_set_t inherited;
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof inherited, &inherited) != 0) return;
  if (sched_getaffinity(getpid(), sizeof others, &others) != 0) return;
  CPU_XOR(&others, &others, &inherited);
  if (CPU_COUNT(&others) > 0) sched_setaffinity(0, sizeof others, &others);
}

void prefer_numa_node(void* memory, size_t bytes, int node) {
  hwloc_set_area_membind(machine(), memory, bytes, bitmap_of(node).get(), HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
}

}  // namespace tandem
