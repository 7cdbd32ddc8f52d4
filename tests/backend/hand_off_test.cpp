#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "support/gpu.h"

namespace tandem {
namespace {

class HandOff : public testing::Test {
 protected:
  static constexpr int kRows = 3;
  static constexpr int kWidth = 4096;
  static constexpr int kExchanges = 5;

  void SetUp() override {
    if (const auto obstacle = gpu_obstacle()) GTEST_SKIP() << *obstacle;
  }

  void start(double wait_seconds) {
    gpu = test::make_test_gpu({.wait_seconds = wait_seconds});
    gpu->reserve({.tokens = kRows, .hidden = kWidth});
    memory = gpu->allocate(sizeof(float) * kRows * kWidth);
  }

  // Each exchange adds what `work` makes of the rows to them.
  void step(const HostLink::Work& work) {
    const Rows rows{reinterpret_cast<float*>(memory.get()), kRows, kWidth, kWidth};
    gpu->run_repeatable(
        0,
        [&] {
          ++times_issued;
          for (int i = 0; i < kExchanges; ++i) {
            gpu->host_link()->send(rows, nullptr, 0);
            gpu->host_link()->receive(work, rows, nullptr);
          }
        },
        [] {});
  }

  std::unique_ptr<Backend> gpu;
  Buffer memory;
  int times_issued = 0;
};

TEST_F(HandOff, AReplayedGraphSeesEveryAnswer) {
  start(20);
  for (int replay = 0; replay < 4; ++replay) {
    step([](Rows x, const Pick* /*picks*/, Rows out) {
      for (int i = 0; i < kRows * kWidth; ++i) out.data[i] = x.data[i] + 1;
    });
  }
  std::vector<float> values(size_t{kRows} * kWidth);
  gpu->run([&] { gpu->copy(values.data(), memory.get(), sizeof(float) * values.size()); });
  EXPECT_EQ(times_issued, 1);
  EXPECT_EQ(std::ranges::count(values, (1 << 20) - 1), std::ssize(values));  // x <- 2x + 1, twenty times
}

TEST_F(HandOff, ALateCpuFailsTheStep) {
  start(0.2);
  EXPECT_THROW(step([](Rows /*x*/, const Pick* /*picks*/, Rows /*out*/) {
                 std::this_thread::sleep_for(std::chrono::milliseconds(400));
               }),
               Error);
}

TEST_F(HandOff, AFailureOnTheHostReleasesTheGpu) {
  start(60);
  const double begin = monotonic_seconds();
  EXPECT_THROW(step([](Rows /*x*/, const Pick* /*picks*/, Rows /*out*/) { throw std::bad_alloc(); }), std::bad_alloc);
  gpu->run([] {});
  EXPECT_LT(monotonic_seconds() - begin, 20);
}

}  // namespace
}  // namespace tandem
