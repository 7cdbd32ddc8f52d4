#include "backend/trial_sum.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <future>
#include <mutex>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace tandem {
namespace {

// NCCL chooses its algorithm and protocol by size. These are like a decode step, a short prompt and a long one.
constexpr size_t kTrialCounts[] = {size_t{1} << 12, size_t{1} << 17, size_t{1} << 21};
constexpr size_t kTrialBytes = std::ranges::max(kTrialCounts) * sizeof(float);

struct TrialRank {
  Backend* backend;
  Array<float> on_host;
  Array<float> on_device;
};

void sum_known_values(Collectives& collectives, std::span<const TrialRank> ranks, int rank) {
  constexpr size_t kPeriod = 1009;  // keeps every sum exact in FP32
  const size_t factor = ranks.size() * (ranks.size() + 1) / 2;
  Backend& backend = *ranks[rank].backend;
  float* values = ranks[rank].on_host.get();
  float* on_device = ranks[rank].on_device.get();
  for (const size_t count : kTrialCounts) {
    for (size_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % kPeriod * (rank + 1));
    backend.run([&] {
      backend.copy(on_device, values, count * sizeof(float));
      collectives.all_reduce(rank, on_device, count);
      backend.copy(values, on_device, count * sizeof(float));
    });
    for (size_t i = 0; i < count; ++i) {
      if (values[i] != static_cast<float>(i % kPeriod * factor))
        fail("a trial sum through {} came out wrong", collectives.description());
    }
  }
}

bool all_end_within(const std::vector<std::future<void>>& threads, double seconds) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
  return std::ranges::all_of(
      threads, [&](const auto& thread) { return thread.wait_until(deadline) == std::future_status::ready; });
}

}  // namespace

void run_trial_sums(Collectives& collectives, std::span<Backend* const> ranks, double seconds) {
  // Allocating may wait for an idle GPU, so it comes before any rank's kernels.
  std::vector<TrialRank> members;
  for (Backend* rank : ranks)
    members.push_back({rank, {rank->allocate_mapped(kTrialBytes)}, {rank->allocate(kTrialBytes)}});

  // The first failure is the cause. The abort makes the other ranks fail too.
  std::once_flag first;
  std::string failure;
  const auto give_up = [&](const std::string& reason) {
    std::call_once(first, [&] { failure = reason; });
    collectives.abort();
  };
  std::vector<std::future<void>> threads;
  threads.reserve(ranks.size());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    threads.push_back(std::async(std::launch::async, [&, rank] {
      try {
        sum_known_values(collectives, members, rank);
      } catch (const std::exception& error) {
        give_up(error.what());
        ranks[rank]->run([] {});  // waits for what it has queued
      }
    }));
  }
  if (!all_end_within(threads, seconds)) {
    give_up(fmt::format("a trial sum through {} took over {} s", collectives.description(), seconds));
    if (!all_end_within(threads, seconds)) {
      log::error("{}, and its abort did not free the GPUs; start again with another value of --collectives", failure);
      std::_Exit(EXIT_FAILURE);
    }
  }
  for (std::future<void>& thread : threads) thread.get();
  if (!failure.empty()) throw Error(failure);
}

}  // namespace tandem
