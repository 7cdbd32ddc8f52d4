#include "base/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "base/log.h"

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

}  // namespace

std::vector<Processor> usable_processors() {
  const Bitmap allowed = empty_bitmap();
  if (hwloc_get_cpubind(machine(), allowed.get(), HWLOC_CPUBIND_PROCESS) != 0) hwloc_bitmap_fill(allowed.get());
  std::vector<Processor> processors;
  hwloc_obj_t previous_core = nullptr;
  for (hwloc_obj_t unit = nullptr; (unit = hwloc_get_next_obj_by_type(machine(), HWLOC_OBJ_PU, unit)) != nullptr;) {
    if (hwloc_bitmap_isset(allowed.get(), unit->os_index) == 0) continue;
    hwloc_obj_t core = hwloc_get_ancestor_obj_by_type(machine(), HWLOC_OBJ_CORE, unit);
    processors.push_back({.id = static_cast<int>(unit->os_index),
                          .node = std::max(0, hwloc_bitmap_first(unit->nodeset)),
                          .first_of_core = core == nullptr || core != previous_core});
    previous_core = core;
  }
  return processors;
}

std::vector<int> choose_workers(const std::vector<Processor>& processors, std::optional<int> threads,
                                const std::vector<int>& nodes) {
  for (const int node : nodes) {
    if (std::ranges::count(processors, node, &Processor::node) == 0) {
      fail("--kt-numa-nodes names node {}, where this process has no processor; see `numactl --hardware`", node);
    }
  }
  std::vector<Processor> spare = processors;
  std::erase_if(spare, [&](const Processor& p) { return !nodes.empty() && std::ranges::count(nodes, p.node) == 0; });
  std::ranges::stable_partition(spare, &Processor::first_of_core);

  int wanted = threads.value_or(std::ranges::count(spare, true, &Processor::first_of_core));
  if (wanted > std::ssize(spare)) {
    log::warning("{} CPU threads were asked for, but only {} processors are usable; using {}", wanted, spare.size(),
                 spare.size());
    wanted = static_cast<int>(spare.size());
  }

  std::vector<std::vector<int>> pools(std::max<size_t>(nodes.size(), 1));
  for (size_t turn = 0; wanted > 0; ++turn) {
    const size_t pool = turn % pools.size();
    const auto next = nodes.empty() ? spare.begin() : std::ranges::find(spare, nodes[pool], &Processor::node);
    if (next == spare.end()) continue;
    pools[pool].push_back(next->id);
    spare.erase(next);
    --wanted;
  }
  std::vector<int> workers;
  for (const auto& pool : pools) workers.insert(workers.end(), pool.begin(), pool.end());
  return workers;
}

void pin_current_thread(int processor) {
  hwloc_set_cpubind(machine(), bitmap_of(processor).get(), HWLOC_CPUBIND_THREAD);
}

void prefer_numa_node(void* memory, size_t bytes, int node) {
  hwloc_set_area_membind(machine(), memory, bytes, bitmap_of(node).get(), HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
}

}  // namespace tandem
