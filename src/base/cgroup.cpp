#include "base/cgroup.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <vector>

namespace tandem {
namespace {

namespace fs = std::filesystem;

// Every group from the top down to this process's own, as any of them may set a limit. Version 1 has a tree for each
// controller, and version 2 has one whose controller is "".
std::vector<fs::path> groups_of(const fs::path& root, const std::string& controller) {
  std::vector groups{root / "sys/fs/cgroup" / controller};
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    for (const fs::path& part : fs::path(path).relative_path()) groups.push_back(groups.back() / part);
  }
  return groups;
}

// Cached file pages count as room: the kernel drops them on demand. The usage includes the groups below this one, so
// the cache must too. In version 1, only the keys of memory.stat that start with "total_" do.
size_t room_in(const fs::path& group, const char* limit_file, const char* usage_file, const std::string& key_prefix) {
  const auto limit = read_number(group / limit_file);
  if (!limit) return SIZE_MAX;
  const size_t usage = read_number(group / usage_file).value_or(0);
  const size_t cached = read_number(group / "memory.stat", key_prefix + "active_file ").value_or(0) +
                        read_number(group / "memory.stat", key_prefix + "inactive_file ").value_or(0);
  return *limit - std::min(*limit, usage - std::min(usage, cached));
}

}  // namespace

std::optional<size_t> read_number(const fs::path& file, const std::string& key) {
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    size_t value = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> value) return value;
  }
  return std::nullopt;
}

size_t container_ram_left(const fs::path& root) {
  size_t room = SIZE_MAX;
  for (const fs::path& group : groups_of(root, "memory"))
    room = std::min(room, room_in(group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"));
  for (const fs::path& group : groups_of(root, ""))
    room = std::min(room, room_in(group, "memory.max", "memory.current", ""));
  return room;
}

std::optional<int> container_processors(const fs::path& root) {
  std::optional<int> fewest;
  // No quota is written as "max" or -1.
  const auto note = [&](std::istream& quotas, std::istream& periods) {
    int64_t quota = 0;
    int64_t period = 0;
    if (!(quotas >> quota && periods >> period) || quota <= 0 || period <= 0) return;
    fewest = static_cast<int>(std::clamp<int64_t>(quota / period, 1, fewest.value_or(INT32_MAX)));
  };
  for (const fs::path& group : groups_of(root, "cpu")) {
    std::ifstream quota(group / "cpu.cfs_quota_us");
    std::ifstream period(group / "cpu.cfs_period_us");
    note(quota, period);
  }
  for (const fs::path& group : groups_of(root, "")) {
    std::ifstream both(group / "cpu.max");
    note(both, both);
  }
  return fewest;
}

}  // namespace tandem
