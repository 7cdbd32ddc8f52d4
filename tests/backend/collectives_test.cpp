#include "backend/cpu/collectives.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <random>

#include "backend/cpu/cpu_backend.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/team.h"
#include "support/gpu.h"

namespace tandem {
namespace {

constexpr size_t kMostValues = 600'004;  // several rounds of the GPU's kernel, the last not full

class Sums : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    const int ranks = GetParam() == "nccl" ? 1 : 3;
    if (GetParam() == "cpu") {
      devices.collectives = make_cpu_collectives(ranks);
      for (int rank = 0; rank < ranks; ++rank)
        devices.backends.push_back(make_cpu_backend(pool, cpu::kReferenceKernels));
    } else {
      if (const auto obstacle = gpu_obstacle()) GTEST_SKIP() << *obstacle;
      try {
        devices = test::open_test_gpus({}, {ranks, ranks == 1 ? GpuTransport::kNccl : GpuTransport::kHost, true});
      } catch (const Error& error) {
        if (ranks == 1) GTEST_SKIP() << error.what();
        throw;
      }
    }
    for (const auto& backend : devices.backends) {
      backend->reserve({.tokens = 1, .hidden = 4});
      on_host.push_back({backend->allocate_mapped(kMostValues * sizeof(float))});
      on_device.push_back({backend->allocate(kMostValues * sizeof(float))});
    }
  }

  [[nodiscard]] std::function<void()> summing(int rank, size_t count) const {
    return [=, this] {
      devices.backends[rank]->copy(on_device[rank].get(), on_host[rank].get(), count * sizeof(float));
      devices.collectives->all_reduce(rank, on_device[rank].get(), count);
      devices.backends[rank]->copy(on_host[rank].get(), on_device[rank].get(), count * sizeof(float));
    };
  }

  ThreadPool pool{choose_workers(usable_machine(), 1, {})};
  Devices devices;
  std::vector<Array<float>> on_host;
  std::vector<Array<float>> on_device;
};

TEST_P(Sums, AreExactOnEveryRankWhenReplayed) {
  const int ranks = static_cast<int>(devices.backends.size());
  std::vector<int> processors;
  for (const Workers& own : divide_workers(choose_workers(usable_machine(), {}, {}), ranks))
    processors.push_back(own[0].processors[0]);
  Team team(processors, [&] { devices.collectives->abort(); });
  std::mt19937 random(3);
  for (int repeat = 0; repeat < 5; ++repeat) {
    for (const int count : {4, 7168, static_cast<int>(kMostValues), 20'000}) {
      std::vector<float> expected(count);
      for (const Array<float>& values : on_host) {
        for (int i = 0; i < count; ++i) expected[i] += values.get()[i] = std::normal_distribution<float>()(random);
      }
      team.run([&](int rank) { devices.backends[rank]->prepare_repeatable(count, summing(rank, count)); });
      team.run([&](int rank) { devices.backends[rank]->run_repeatable(count, summing(rank, count), [] {}); });
      for (const Array<float>& values : on_host)
        ASSERT_TRUE(std::equal(expected.begin(), expected.end(), values.get())) << count;
    }
  }
  EXPECT_EQ(devices.collectives->straggler(), std::nullopt);
}

TEST_P(Sums, NameAMissingRankAndCanBeAborted) {
  const int missing = devices.backends.size() > 1 ? 1 : -1;
  if (missing < 0) GTEST_SKIP() << "needs several ranks";
  const auto start = [&](int rank) {
    return std::async(std::launch::async, [this, rank] { devices.backends[rank]->run(summing(rank, 4)); });
  };
  const std::array waiting{start(0), start(2)};
  const double deadline = monotonic_seconds() + 20;
  while (devices.collectives->straggler() != missing && monotonic_seconds() < deadline) std::this_thread::yield();
  EXPECT_EQ(devices.collectives->straggler(), missing);
  EXPECT_EQ(waiting[0].wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  devices.collectives->abort();
  for (const auto& rank : waiting) EXPECT_EQ(rank.wait_for(std::chrono::seconds(20)), std::future_status::ready);
}

INSTANTIATE_TEST_SUITE_P(, Sums, testing::Values("cpu", "host", "nccl"), [](const auto& test) { return test.param; });

// Before any test touches a GPU.
const bool kPrepared = (expect_several_ranks(), true);

}  // namespace
}  // namespace tandem
