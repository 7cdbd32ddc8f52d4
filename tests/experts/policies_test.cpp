#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "experts/cache_policy.h"
#include "experts/prefill_uploader.h"
#include "experts/split_tuner.h"

namespace tandem {
namespace {

// Follows a policy's admissions, as the cache does.
struct Slots {
  CachePolicy policy{256, 16};
  std::vector<int> held = std::vector(16, -1);
  int admissions = 0;

  void step(const std::vector<int>& picks) {
    for (const int expert : picks) policy.note_pick(expert);
    for (const auto& [expert, slot, evicted] : policy.end_step([](int /*expert*/) { return true; })) {
      EXPECT_EQ(held[slot], evicted);
      EXPECT_FALSE(holds(expert));
      EXPECT_EQ(std::ranges::count(picks, evicted), 0) << "the step may still be reading it";
      held[slot] = expert;
      ++admissions;
    }
  }
  [[nodiscard]] bool holds(int expert) const { return std::ranges::count(held, expert) > 0; }
};

TEST(CachePolicy, KeepsTheFavouritesAndFollowsAChangeOfTopic) {
  Slots slots;
  std::mt19937 random(1);
  for (const int first_favourite : {0, 100, 200}) {
    for (int step = 0; step < 700; ++step) {
      const auto favourite = [&] { return first_favourite + static_cast<int>(random() % 12); };
      slots.step({favourite(), favourite(), favourite(), static_cast<int>(random() % 256)});
      if (step < 150) continue;
      for (int i = 0; i < 12; ++i) ASSERT_TRUE(slots.holds(first_favourite + i)) << "step " << step;
    }
  }
}

TEST(CachePolicy, WithdrawnSlotsCostOnlyTheLeastPopular) {
  CachePolicy policy(8, 4);
  for (int expert = 0; expert < 4; ++expert) {
    ASSERT_EQ(policy.admit(expert).slot, expert);
    for (int pick = 0; pick < std::array{1, 5, 9, 2}[expert]; ++pick) policy.note_pick(expert);
  }
  const auto any = [](int /*expert*/) { return true; };
  policy.end_step(any);
  const std::vector<CachePolicy::Move> moves = policy.withdraw(std::array{2, 3, 3});
  ASSERT_EQ(moves.size(), 2);
  EXPECT_EQ(std::tuple(moves[0].from, moves[0].to.expert, moves[0].to.slot, moves[0].to.evicted),
            std::tuple(2, 2, 0, 0));
  EXPECT_EQ(std::tuple(moves[1].to.expert, moves[1].to.slot), std::tuple(3, -1));
  policy.restore(3);
  policy.note_pick(7);
  EXPECT_TRUE(policy.end_step(any).empty()) << "that slot was withdrawn twice";
  policy.restore(3);
  policy.note_pick(7);
  EXPECT_EQ(policy.end_step(any).at(0).slot, 3);
}

TEST(CachePolicy, RandomRoutingCausesFewUploads) {
  Slots slots;
  std::mt19937 random(2);
  for (int step = 0; step < 2000; ++step) {
    std::vector<int> picks(6);
    std::ranges::generate(picks, [&] { return random() % 256; });
    slots.step(picks);
  }
  EXPECT_LT(slots.admissions, 2000 * 6 / 20);
}

struct Pipes {
  double cpu_rate;  // bytes a second
  double link_rate;
  std::array<double, SplitChoice::kMostDepth + 1> time_by_depth{1, 1, 1, 1, 1};
};

// The mean level and depth over the last steps.
std::pair<double, double> settle(SplitTuner& tuner, const Pipes& pipes) {
  constexpr int kSteps = 2000;
  std::mt19937 random(3);
  std::pair<double, double> mean;
  for (int step = -kSteps; step < kSteps; ++step) {
    const double missed = std::uniform_real_distribution(1e8, 6e8)(random);
    const auto [level, depth] = tuner.choice();
    const double share = level / 8.0;
    const double noise = step % 37 == 0 ? 3 : std::normal_distribution(1.0, 0.02)(random);
    if (step >= 0) mean = {mean.first + 1.0 * level / kSteps, mean.second + 1.0 * depth / kSteps};
    const double seconds = 0.002 + missed * std::max((1 - share) / pipes.cpu_rate, share / pipes.link_rate);
    tuner.record(noise * pipes.time_by_depth[depth] * seconds, missed);
  }
  return mean;
}

TEST(SplitTuner, FindsTheBalanceAndAUselessPipe) {
  SplitTuner tuner({2, 2}, {}, {8, 4});
  EXPECT_NEAR(settle(tuner, {50e9, 50e9}).first, 4, 0.2);
  EXPECT_NEAR(settle(tuner, {100e9, 2e9}).first, 0, 0.2);
  EXPECT_NEAR(settle(tuner, {1e9, 50e9}).first, 8, 0.2);
  SplitTuner capped({2, 2}, {}, {1, 0});
  EXPECT_NEAR(settle(capped, {1e9, 50e9}).first, 1, 0.2);
  SplitTuner fixed({2, 2}, {5, 1}, {5, 1});
  EXPECT_NEAR(settle(fixed, {1e9, 50e9}).first, 5, 1e-9);
}

TEST(SplitTuner, GuessesAsMuchAsPaysDownToNothing) {
  SplitTuner tuner({2, 2}, {}, {8, 4});
  EXPECT_NEAR(settle(tuner, {50e9, 50e9, {1, 1.06, 1.04, 1.1, 1.2}}).second, 0, 0.2);
  EXPECT_NEAR(settle(tuner, {50e9, 50e9, {1, 0.93, 0.87, 0.8, 0.9}}).second, 3, 0.2);
}

TEST(SplitTuner, TriesOnlyTheUsualNumberOfRows) {
  SplitTuner tuner({2, 2}, {}, {8, 4});
  for (int step = 0; step < 100; ++step) EXPECT_EQ(tuner.takes_part(step % 3 == 2 ? 3 : 4), step % 3 != 2);
  for (int step = 0; step < 16; ++step) tuner.takes_part(3);
  EXPECT_TRUE(tuner.takes_part(3));
  EXPECT_FALSE(tuner.takes_part(4));
}

TEST(BalancePipes, StreamsTheBusiestExpertsUntilBothPipesEndTogether) {
  const std::vector<int> even(12, 16);  // each costs the CPU two reads
  EXPECT_EQ(balance_pipes(even, 0, {.link = 2, .cpu = 1}), 6);
  EXPECT_EQ(balance_pipes(even, 4, {.link = 2, .cpu = 1}), 4);
  EXPECT_EQ(balance_pipes(even, 0, {.link = 1000, .cpu = 1}), 0);
  EXPECT_EQ(balance_pipes(even, 0, {.link = 1, .cpu = 1000}), 12);
  EXPECT_EQ(balance_pipes(std::vector{1600, 1, 1}, 0, {.link = 2, .cpu = 1}), 1);
}

TEST(Streaming, StagesOnlyExpertsThatTheCpuWouldTakeLongerOver) {
  const std::vector tokens{320, 160, 48, 1};  // 21, 11, 4 and about 1 times the cost of reading an expert
  EXPECT_EQ(count_worth_staging(tokens, {.link = 10, .cpu = 1}), 2);
  EXPECT_EQ(count_worth_staging(tokens, {.link = 30, .cpu = 1}), 0);
}

}  // namespace
}  // namespace tandem
