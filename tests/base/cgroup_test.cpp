#include "base/cgroup.h"

#include <gtest/gtest.h>

#include "support/temp_folder.h"

namespace tandem {
namespace {

TEST(Cgroup, Version2TakesTheTightestLimitOnTheWayDown) {
  const test::TempFolder root;
  root.write("proc/self/cgroup", "0::/pods/ours\n");
  root.write("sys/fs/cgroup/pods/ours/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pods/ours/memory.max", "max\n");
  root.write("sys/fs/cgroup/pods/theirs/cpu.max", "100000 100000\n");
  EXPECT_EQ(container_processors(root.path()), std::nullopt);
  EXPECT_EQ(container_ram_left(root.path()), SIZE_MAX);

  root.write("sys/fs/cgroup/cpu.max", "1600000 100000\n");
  root.write("sys/fs/cgroup/pods/cpu.max", "650000 100000\n");
  root.write("sys/fs/cgroup/pods/memory.max", "1000\n");
  root.write("sys/fs/cgroup/pods/memory.current", "700\n");
  root.write("sys/fs/cgroup/pods/memory.stat", "anon 500\ninactive_file 150\nactive_file 50\n");
  EXPECT_EQ(container_processors(root.path()), 6);
  EXPECT_EQ(container_ram_left(root.path()), 500);
}

TEST(Cgroup, Version1HasATreeForEachController) {
  const test::TempFolder root;
  root.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(container_processors(root.path()), std::nullopt);
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "50000\n");
  root.write("sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(container_processors(root.path()), 1);
}

TEST(Cgroup, Version1CountsThePageCacheOfGroupsBelowALimit) {
  const test::TempFolder root;
  root.write("proc/self/cgroup", "3:memory:/job/step\n");
  root.write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1000\n");
  root.write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "900\n");
  root.write("sys/fs/cgroup/memory/job/memory.stat",
             "inactive_file 0\nactive_file 0\ntotal_rss 200\ntotal_inactive_file 600\ntotal_active_file 100\n");
  EXPECT_EQ(container_ram_left(root.path()), 800);
}

}  // namespace
}  // namespace tandem
