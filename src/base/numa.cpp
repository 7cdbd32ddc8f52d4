#include "base/numa.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <thread>
#include <vector>

#include "base/cgroup.h"
#include "base/log.h"
#include "base/shard.h"

namespace tandem {
namespace {

bool nodes_have_room(const BytesByNode& needed, const std::filesystem::path& root) {
  return std::ranges::all_of(needed, [&](const auto& need) {
    const auto& [node, bytes] = need;
    const auto free_kibibytes = read_number(root / fmt::format("sys/devices/system/node/node{}/meminfo", node),
                                            fmt::format("Node {} MemFree:", node));
    // Linux turns to another node a little before this one is full.
    return !free_kibibytes || *free_kibibytes * 1024 >= bytes + bytes / 16;
  });
}

void drop_cached_pages(const std::string& file) {
  const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return;
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  close(descriptor);
}

// For each mapping, by its address: how many pages each node holds. A line is like "7f2a00000000 default N0=9 N1=3".
std::map<uintptr_t, std::map<int, size_t>> read_numa_maps(const std::filesystem::path& root) {
  std::map<uintptr_t, std::map<int, size_t>> mappings;
  std::ifstream lines(root / "proc/self/numa_maps");
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    uintptr_t address = 0;
    if (!(words >> std::hex >> address)) continue;
    std::map<int, size_t>& pages = mappings[address];
    for (std::string word; words >> word;) {
      std::istringstream field(word);
      int node = 0;
      if (field.get() == 'N' && field >> node && field.get() == '=') field >> pages[node];
    }
  }
  return mappings;
}

}  // namespace

BytesByNode bytes_by_node(std::span<const NodeRegion> regions) {
  BytesByNode bytes;
  for (const NodeRegion& region : regions) bytes[region.workers.node] += region.memory.size();
  return bytes;
}

std::string describe(const BytesByNode& bytes) {
  std::string text;
  for (const auto& [node, count] : bytes)
    text += fmt::format("{}{} on node {}", text.empty() ? "" : ", ", log::bytes(count), node);
  return text;
}

void make_room_on_nodes(const BytesByNode& needed, const std::set<std::string>& files,
                        const std::filesystem::path& root) {
  for (const std::string& file : files) {
    if (nodes_have_room(needed, root)) return;
    drop_cached_pages(file);
  }
}

void touch_first(std::span<const NodeRegion> regions) {
  constexpr size_t kPageBytes = 4096;
  constexpr size_t kRunBytes = size_t{2} << 20;  // a huge page, so that no two threads fault on the same one
  std::map<int, std::vector<std::span<std::byte>>> parts_by_processor;
  for (const auto& [memory, workers] : regions) {
    const int count = static_cast<int>(workers.processors.size());
    for (int worker = 0; worker < count; ++worker) {
      const Range runs = Shard{worker, count}.of(static_cast<int>(ceil_div(memory.size(), kRunBytes)));
      if (runs.empty()) continue;
      const std::span<std::byte> rest = memory.subspan(runs.first * kRunBytes);
      parts_by_processor[workers.processors[worker]].push_back(
          rest.first(std::min(rest.size(), runs.count * kRunBytes)));
    }
  }
  // A ThreadPool would not do: its workers take over each other's tasks, and its caller need not be pinned.
  std::vector<std::jthread> threads;
  threads.reserve(parts_by_processor.size());
  for (const auto& own : parts_by_processor) {
    threads.emplace_back([&own] {
      pin_current_thread(own.first);
      for (const std::span<volatile std::byte> part : own.second) {
        for (size_t offset = 0; offset < part.size(); offset += kPageBytes) part[offset] = std::byte{0};
      }
    });
  }
}

std::optional<double> misplaced_share(std::span<const NodeRegion> regions, const std::filesystem::path& root) {
  const auto mappings = read_numa_maps(root);
  size_t total = 0;
  size_t misplaced = 0;
  for (const NodeRegion& region : regions) {
    const auto next = mappings.upper_bound(reinterpret_cast<uintptr_t>(region.memory.data()));
    if (next == mappings.begin()) continue;
    for (const auto& [node, pages] : std::prev(next)->second) {
      total += pages;
      if (node != region.workers.node) misplaced += pages;
    }
  }
  if (total == 0) return std::nullopt;
  return static_cast<double>(misplaced) / static_cast<double>(total);
}

bool may_bind_memory() { return syscall(SYS_mbind, nullptr, 0UL, MPOL_DEFAULT, nullptr, 0UL, 0U) == 0; }

std::string placement_remedy(bool may_bind) {
  return fmt::format(
      "{}ee with `numactl --hardware` that every node has free memory, and if not, run as root on the host: "
      "echo 1 > /proc/sys/vm/drop_caches",
      may_bind ? "S" : "The system refuses mbind, so start without numactl, or give docker --cap-add SYS_NICE. Also s");
}

}  // namespace tandem
