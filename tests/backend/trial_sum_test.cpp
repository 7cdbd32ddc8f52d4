#include "backend/trial_sum.h"

#include <gtest/gtest.h>

#include <atomic>
#include <functional>
#include <utility>

#include "backend/cpu/collectives.h"
#include "backend/cpu/cpu_backend.h"
#include "base/error.h"

namespace tandem {
namespace {

// Sums on the CPU, where rank 1 first does some harm.
class HarmedSums final : public Collectives {
 public:
  using Harm = std::function<void(HarmedSums& sums, float* values, size_t count)>;

  explicit HarmedSums(Harm harm) : harm_(std::move(harm)) {}

  [[nodiscard]] std::string description() const override { return "a test"; }
  void all_reduce(int rank, float* values, size_t count) override {
    if (rank == 1) harm_(*this, values, count);
    sums_->all_reduce(rank, values, count);
  }
  void abort() override {
    sums_->abort();
    aborted = true;
    aborted.notify_all();
  }
  [[nodiscard]] std::optional<int> straggler() const override { return std::nullopt; }

  std::atomic<bool> aborted = false;

 private:
  Harm harm_;
  std::unique_ptr<Collectives> sums_ = make_cpu_collectives(2);
};

// Empty if the trial passes.
std::string trial_failure(const HarmedSums::Harm& harm, double seconds = 60) {
  ThreadPool pool(choose_workers(usable_machine(), 1, {}));
  const auto first = make_cpu_backend(pool, cpu::kReferenceKernels);
  const auto second = make_cpu_backend(pool, cpu::kReferenceKernels);
  HarmedSums sums(harm);
  std::string failure;
  try {
    run_trial_sums(sums, std::vector{first.get(), second.get()}, seconds);
  } catch (const Error& error) {
    failure = error.what();
  }
  EXPECT_EQ(sums.aborted, !failure.empty());
  return failure;
}

TEST(TrialSum, PassesSoundSums) {
  EXPECT_EQ(trial_failure([](auto&, float*, size_t) {}), "");
}

TEST(TrialSum, GivesTheFirstFailureAndReleasesTheOtherRanks) {
  EXPECT_EQ(trial_failure([](auto&, float*, size_t) { fail("no shared memory"); }), "no shared memory");
}

TEST(TrialSum, SeesOneValueLostFromALargeSum) {
  const auto lose = [](auto&, float* values, size_t count) { values[count - 1] *= count > 1'000'000 ? 0 : 1; };
  EXPECT_EQ(trial_failure(lose), "a trial sum through a test came out wrong");
}

TEST(TrialSum, EndsAHang) {
  EXPECT_EQ(trial_failure([](auto& sums, float*, size_t) { sums.aborted.wait(false); }, 0.5),
            "a trial sum through a test took over 0.5 s");
}

}  // namespace
}  // namespace tandem
