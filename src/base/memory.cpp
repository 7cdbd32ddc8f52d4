#include "base/memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "base/cgroup.h"
#include "base/error.h"
#include "base/log.h"
#include "base/topology.h"

namespace tandem {
namespace {

constexpr size_t kSmallPage = 4096;
constexpr size_t kHugePage = size_t{2} << 20;

}  // namespace

Buffer allocate_host(size_t bytes, std::optional<int> numa_node) {
  const size_t mapped = round_up(bytes, kHugePage) + kHugePage;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED)
    fail("cannot map {} of RAM; check `ulimit -v` and vm.overcommit_memory", log::bytes(bytes));
  madvise(mapping, mapped, bytes >= kHugePage / 2 ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  madvise(mapping, mapped, MADV_DONTFORK);  // or run_isolated() would copy the page tables of all experts
  // The last page is never used. Protecting it keeps Linux from merging this mapping with the next, so that
  // /proc/self/numa_maps has a line for each.
  mprotect(static_cast<std::byte*>(mapping) + mapped - kSmallPage, kSmallPage, PROT_NONE);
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
  return std::min(*kibibytes * 1024, container_ram_left());
}

}  // namespace tandem
