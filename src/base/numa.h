#pragma once

// Puts memory on NUMA nodes without relying on mbind(), which Docker refuses unless a container has CAP_SYS_NICE.
// Linux takes a page from the node of the thread that first writes it, as long as that node has free memory.

#include <cstddef>
#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "base/workers.h"

namespace tandem {

// A whole allocation from allocate_host(), and the workers on whose node it belongs.
struct NodeRegion {
  std::span<std::byte> memory;
  WorkerGroup workers;
};

using BytesByNode = std::map<int, size_t>;

BytesByNode bytes_by_node(std::span<const NodeRegion> regions);
// "73.58 GB on node 0, 73.58 GB on node 1"
std::string describe(const BytesByNode& bytes);

// When a node is full of page cache, Linux uses another node rather than drop that cache. So this drops the cached
// pages of one file after another, until each node has the free memory that is needed of it. `root` holds sys/.
void make_room_on_nodes(const BytesByNode& needed, const std::set<std::string>& files,
                        const std::filesystem::path& root = "/");

// Writes a zero to every page of the regions, each from the processors of its own workers.
void touch_first(std::span<const NodeRegion> regions);

// The share of the regions' pages that lie on another node than their workers', or nothing if Linux does not say. It
// reads /proc/self/numa_maps under `root`, as Docker refuses move_pages() too.
std::optional<double> misplaced_share(std::span<const NodeRegion> regions, const std::filesystem::path& root = "/");
// A larger share is worth a warning.
inline constexpr double kTolerableMisplacedShare = 0.02;

// Whether the system allows mbind().
bool may_bind_memory();
// What a user can do about misplaced pages, as a sentence without its full stop.
std::string placement_remedy(bool may_bind);

}  // namespace tandem
