#include "base/blocking_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <latch>
#include <stdexcept>

namespace tandem {
namespace {

TEST(BlockingPool, EachTaskRunsOnceInEveryRound) {
  BlockingPool pool(5);
  for (int round = 0; round < 500; ++round) {
    std::vector<int> runs(round % 40);
    pool.start(static_cast<int>(runs.size()), [&](int task) { ++runs[task]; });
    pool.await();
    ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
  }
}

TEST(BlockingPool, TasksWaitSideBySideWhileTheCallerGoesOn) {
  BlockingPool pool(8);
  std::latch everyone(9);
  std::atomic<int> finished = 0;
  pool.start(8, [&](int /*task*/) {
    everyone.arrive_and_wait();
    ++finished;
  });
  everyone.arrive_and_wait();
  pool.await();
  EXPECT_EQ(finished, 8);
}

TEST(BlockingPool, AFailureReachesTheCallerOnce) {
  BlockingPool pool(3);
  pool.start(20, [](int task) {
    if (task == 7) throw std::range_error("seven");
  });
  EXPECT_THROW(pool.await(), std::range_error);
  pool.start(2, [](int /*task*/) {});
  EXPECT_NO_THROW(pool.await());
}

}  // namespace
}  // namespace tandem
