#include "base/numa.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <linux/magic.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <vector>

#include "base/memory.h"
#include "support/temp_folder.h"

namespace tandem {
namespace {

constexpr size_t kTestPage = 4096;
constexpr size_t kRegionPages = 1300;  // ends inside a huge page
constexpr size_t kRegionBytes = kRegionPages * kTestPage;

std::byte* watched_memory = nullptr;
std::array<int, 2 * kRegionPages> first_toucher;

void note_toucher(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  const size_t page = (static_cast<std::byte*>(fault->si_addr) - watched_memory) / kTestPage;
  first_toucher.at(page) = sched_getcpu();
  mprotect(watched_memory + page * kTestPage, kTestPage, PROT_READ | PROT_WRITE);
}

TEST(Numa, EveryPageIsFirstTouchedOnItsOwnWorkersProcessor) {
  const std::vector<Processor> processors = usable_machine().processors;
  if (processors.size() < 2) GTEST_SKIP() << "needs two processors";
  const std::array ids{processors.front().id, processors.back().id};
  const Buffer memory = allocate_host(2 * kRegionBytes);
  watched_memory = memory.get();
  first_toucher.fill(-1);
  ASSERT_EQ(mprotect(watched_memory, 2 * kRegionBytes, PROT_NONE), 0);
  struct sigaction watch = {};
  struct sigaction before = {};
  watch.sa_sigaction = note_toucher;
  watch.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &watch, &before);
  touch_first(std::vector<NodeRegion>{{{watched_memory, kRegionBytes}, {0, {ids[0], ids[0]}}},
                                      {{watched_memory + kRegionBytes, kRegionBytes}, {1, {ids[1]}}}});
  sigaction(SIGSEGV, &before, nullptr);
  for (size_t page = 0; page < first_toucher.size(); ++page)
    ASSERT_EQ(first_toucher[page], ids[page / kRegionPages]) << page;
}

TEST(Numa, PagesAreCountedForEachRegionApart) {
  if (!std::filesystem::exists("/proc/self/numa_maps")) GTEST_SKIP() << "needs a kernel with NUMA";
  constexpr size_t kBytes = size_t{4} << 20;
  constexpr int kAbsentNode = 1000;
  const Processor here = usable_machine().processors.front();
  std::vector<Buffer> memory;
  std::vector<NodeRegion> regions;
  for (const int node : {here.node, kAbsentNode, here.node, here.node})
    regions.push_back({{memory.emplace_back(allocate_host(kBytes)).get(), kBytes}, {node, {here.id}}});
  EXPECT_EQ(misplaced_share(regions), std::nullopt);
  touch_first(std::span(regions).first(1));
  EXPECT_EQ(misplaced_share(regions), 0);
  touch_first(regions);
  EXPECT_EQ(misplaced_share(regions), 0.25);
}

TEST(Numa, AMappingMayLieOnSeveralNodes) {
  const test::TempFolder root;
  const auto region_at = [](uintptr_t address, int node) {
    return NodeRegion{{reinterpret_cast<std::byte*>(address), 1}, {node}};
  };
  const std::vector regions{region_at(0x7f0000200000, 0), region_at(0x7f0040000000, 11)};
  EXPECT_EQ(misplaced_share(regions, root.path()), std::nullopt);
  root.write("proc/self/numa_maps",
             "55d000000000 default file=/opt/N0/tandem mapped=70 N1=70 kernelpagesize_kB=4\n"
             "7f0000123000 default anon=100 dirty=100 active=0 N0=60 N11=40 kernelpagesize_kB=4\n"
             "7f0040000000 prefer (many):11 anon=100 dirty=100 N1=10 N11=90 kernelpagesize_kB=4\n");
  EXPECT_EQ(misplaced_share(regions, root.path()), 0.25);
}

bool is_in_page_cache(int descriptor) {
  void* mapping = mmap(nullptr, kTestPage, PROT_READ, MAP_SHARED, descriptor, 0);
  unsigned char resident = 0;
  mincore(mapping, kTestPage, &resident);
  munmap(mapping, kTestPage);
  return (resident & 1) != 0;
}

TEST(Numa, ACheckpointsPageCacheIsDroppedOnlyForANodeThatIsShort) {
  const test::TempFolder root;
  struct statfs disk = {};
  if (statfs(root.path().c_str(), &disk) != 0 || disk.f_type == TMPFS_MAGIC) GTEST_SKIP() << "needs a disk";
  root.write("sys/devices/system/node/node0/meminfo", "Node 0 MemTotal: 9000 kB\nNode 0 MemFree: 8000 kB\n");
  root.write("sys/devices/system/node/node1/meminfo", "Node 1 MemTotal: 9000 kB\nNode 1 MemFree: 1000 kB\n");
  root.write("shard", std::string(kTestPage, 'w'));
  const std::string shard = root.path() / "shard";
  const int descriptor = open(shard.c_str(), O_RDONLY);
  fdatasync(descriptor);
  make_room_on_nodes({{0, 4'000'000}, {1, 500'000}}, {shard}, root.path());
  EXPECT_TRUE(is_in_page_cache(descriptor));
  make_room_on_nodes({{0, 4'000'000}, {1, 4'000'000}}, {shard}, root.path());
  EXPECT_FALSE(is_in_page_cache(descriptor));
  close(descriptor);
}

}  // namespace
}  // namespace tandem
