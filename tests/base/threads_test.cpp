#include <gtest/gtest.h>

#include <algorithm>
#include <ctime>
#include <random>

#include "base/error.h"
#include "base/thread_pool.h"
#include "base/topology.h"

namespace tandem {
namespace {

// More workers than processors, so that some are always late.
ThreadPool crowded_pool() {
  const std::vector<Processor> processors = usable_processors();
  return ThreadPool({processors.front().id, processors.back().id, processors.back().id, processors.front().id});
}

TEST(ThreadPool, RunsEveryTaskOnce) {
  ThreadPool pool = crowded_pool();
  std::mt19937 random(3);
  for (int job = 0; job < 2000; ++job) {
    std::vector<std::atomic<int>> runs(random() % 40);
    pool.parallel_for(static_cast<int>(runs.size()), [&](int task, int /*worker*/) { ++runs[task]; });
    ASSERT_TRUE(std::ranges::all_of(runs, [](const auto& count) { return count == 1; })) << "job " << job;
  }
}

TEST(ThreadPool, PassesAnExceptionOnAndGoesOnWorking) {
  ThreadPool pool = crowded_pool();
  EXPECT_THROW(pool.parallel_for(100, [](int task, int /*worker*/) { task == 77 ? fail("task {}", task) : void(); }),
               Error);
  std::atomic<int> sum = 0;
  pool.parallel_for(100, [&](int task, int /*worker*/) { sum += task; });
  EXPECT_EQ(sum, 4950);
}

TEST(ThreadPool, SleepsWhenIdle) {
  ThreadPool pool = crowded_pool();
  pool.wake();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
}

// Two nodes of two cores, each with two threads.
const std::vector<Processor> kMachine{{0, 0, true}, {4, 0, false}, {1, 0, true}, {5, 0, false},
                                      {2, 1, true}, {6, 1, false}, {3, 1, true}, {7, 1, false}};

TEST(ChooseWorkers, TakesWholeCoresFirstAndClamps) {
  EXPECT_EQ(choose_workers(kMachine, {}, {}), (std::vector{0, 1, 2, 3}));
  EXPECT_EQ(choose_workers(kMachine, 5, {}), (std::vector{0, 1, 2, 3, 4}));
  EXPECT_EQ(choose_workers(kMachine, 60, {}).size(), 8);
}

TEST(ChooseWorkers, GivesEachNamedNodeAPool) {
  EXPECT_EQ(choose_workers(kMachine, {}, {1}), (std::vector{2, 3}));
  EXPECT_EQ(choose_workers(kMachine, 6, {1, 0}), (std::vector{2, 3, 6, 0, 1, 4}));
  EXPECT_EQ(choose_workers(kMachine, {}, {0, 0}), (std::vector{0, 1}));
  EXPECT_THROW(choose_workers(kMachine, {}, {2}), Error);
}

}  // namespace
}  // namespace tandem
