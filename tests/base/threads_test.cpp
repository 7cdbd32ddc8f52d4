#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <ctime>
#include <random>

#include "base/error.h"
#include "base/thread_pool.h"
#include "base/topology.h"

namespace tandem {
namespace {

// More workers than processors, so that some are always late.
ThreadPool crowded_pool() {
  const std::vector<Processor> processors = usable_machine().processors;
  return ThreadPool(
      {{0, {processors.front().id}}, {0, {processors.back().id, processors.back().id, processors.front().id}}});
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

// Its first task lasts until every other has been done, its own run of tasks included.
TEST(ThreadPool, ASlowWorkerHoldsUpOnlyTheTaskThatItHas) {
  constexpr int kTasks = 64;
  ThreadPool pool = crowded_pool();
  std::atomic<int> done = 0;
  std::atomic<int> taken_by_slow = 0;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  const auto await = [&](const auto& holds) {
    while (!holds() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  };
  pool.parallel_for(kTasks, [&](int /*task*/, int worker) {
    taken_by_slow += worker == 2 ? 1 : 0;
    await([&] { return worker == 2 ? done == kTasks - 1 : taken_by_slow > 0; });
    ++done;
  });
  EXPECT_EQ(taken_by_slow, 1);
}

TEST(ThreadPool, SleepsWhenIdle) {
  ThreadPool pool = crowded_pool();
  pool.wake();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(std::chrono::milliseconds(300));
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 100);
}

TEST(ThreadPool, EachGroupStartsOnItsOwnPart) {
  ThreadPool pool = crowded_pool();
  std::barrier all_started(4);
  std::array first_task{-1, -1, -1, -1};
  pool.parallel_for(std::array{30, 33}, [&](int task, int worker) {
    if (first_task.at(worker) >= 0) return;
    first_task.at(worker) = task;
    all_started.arrive_and_wait();
  });
  EXPECT_EQ(first_task, (std::array{0, 30, 31, 32}));
}

}  // namespace
}  // namespace tandem
