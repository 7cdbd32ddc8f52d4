#include "base/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "base/error.h"
#include "base/log.h"
#include "base/topology.h"

namespace tandem {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// The number after `key` on the first line that starts with it. An empty key reads a file of one number.
std::optional<size_t> read_number(const std::filesystem::path& file, const std::string& key = "") {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    size_t value = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) return value;
  }
  return std::nullopt;
}

// Cached file pages count as room: the kernel drops them on demand.
size_t room_in_cgroup(const std::filesystem::path& group, const char* limit_file, const char* usage_file) {
  const auto limit = read_number(group / limit_file);
  if (!limit) return SIZE_MAX;
  const size_t usage = read_number(group / usage_file).value_or(0);
  const size_t cached = read_number(group / "memory.stat", "active_file ").value_or(0) +
                        read_number(group / "memory.stat", "inactive_file ").value_or(0);
  return *limit - std::min(*limit, usage - std::min(usage, cached));
}

}  // namespace

Buffer allocate_host(size_t bytes, std::optional<int> numa_node) {
  const size_t mapped = round_up(bytes, kHugePage) + kHugePage;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED)
    fail("cannot map {} of RAM; check `ulimit -v` and vm.overcommit_memory", log::bytes(bytes));
  madvise(mapping, mapped, MADV_HUGEPAGE);
  if (numa_node) prefer_numa_node(mapping, mapped, *numa_node);
  void* start = mapping;
  size_t space = mapped;
  std::align(kHugePage, bytes, start, space);
  return {static_cast<std::byte*>(start), [mapping, mapped](std::byte* /*start*/) { munmap(mapping, mapped); }};
}

// Not getrusage(), whose figure starts at the parent's.
size_t peak_ram() { return read_number("/proc/self/status", "VmHWM:").value_or(0) * 1024; }

size_t available_ram() {
  const auto kibibytes = read_number("/proc/meminfo", "MemAvailable:");
  if (!kibibytes) fail("cannot read /proc/meminfo; check that /proc is mounted");
  size_t available = *kibibytes * 1024;
  available =
      std::min(available, room_in_cgroup("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"));

  // Version 2: every group from the root down to ours may set a limit.
  std::filesystem::path group = "/sys/fs/cgroup";
  available = std::min(available, room_in_cgroup(group, "memory.max", "memory.current"));
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    if (!line.starts_with("0::/")) continue;
    for (const auto& part : std::filesystem::path(line.substr(4))) {
      group /= part;
      available = std::min(available, room_in_cgroup(group, "memory.max", "memory.current"));
    }
  }
  return available;
}

}  // namespace tandem
