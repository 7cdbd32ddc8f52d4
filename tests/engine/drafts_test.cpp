#include <gtest/gtest.h>

#include <random>

#include "engine/drafts/draft_costs.h"
#include "engine/drafts/lookup.h"

namespace tandem {
namespace {

TEST(Lookup, FindsTheLongestEarlierMatchAndWhatFollowedIt) {
  std::mt19937 random(3);
  std::vector<int32_t> tokens;
  Lookup lookup;
  int long_matches = 0;
  while (tokens.size() < 2500) {
    const size_t from = random() % (tokens.size() + 1);
    for (size_t i = from, end = from + random() % 40; i < std::min(end, tokens.size()); ++i)
      tokens.push_back(int32_t{tokens[i]});
    for (int i = 0; i < 12; ++i) tokens.push_back(static_cast<int32_t>(random() % 30));
    tokens.resize(tokens.size() - random() % std::min<size_t>(tokens.size() - lookup.seen(), 24));
    lookup.extend(tokens);
    const auto match_before = [&](size_t end) {
      const auto earlier = tokens.rend() - static_cast<std::ptrdiff_t>(end);
      return std::min<int>(std::mismatch(earlier, tokens.rend(), tokens.rbegin()).first - earlier, Lookup::kLongMatch);
    };
    int longest = 0;
    for (size_t end = 1; end < tokens.size(); ++end) longest = std::max(longest, match_before(end));
    ASSERT_EQ(std::min(lookup.match_length(), Lookup::kLongMatch), longest < Lookup::kLeastMatch ? 0 : longest);
    if (longest < Lookup::kLeastMatch) continue;
    bool follows_one = false;
    for (size_t end = 1; end < tokens.size(); ++end)
      follows_one |= match_before(end) == longest && tokens[end] == lookup.guess(tokens, 0);
    EXPECT_TRUE(follows_one);
    long_matches += longest > 8 ? 1 : 0;
  }
  EXPECT_GT(long_matches, 10);
}

TEST(Lookup, ALoopGoesOnPastTheEndOfTheText) {
  const std::vector<int32_t> tokens{9, 1, 2, 3, 1, 2};
  Lookup lookup;
  lookup.extend(tokens);
  for (int ahead = 0; ahead < 7; ++ahead) EXPECT_EQ(lookup.guess(tokens, ahead), (ahead + 2) % 3 + 1);
}

TEST(DraftCosts, ARowsCostIsLearntThroughDriftNoiseAndStalls) {
  std::mt19937 random(1);
  for (const auto& [streams, cost] : {std::pair{1, 0.08}, {1, 0.9}, {8, 0.05}}) {
    DraftCosts costs;
    for (int step = 0; step < 200; ++step) {
      const int drafts = streams * static_cast<int>(random() % 4);
      const double plain = (1 + step / 100.0) * std::normal_distribution(1.0, 0.02)(random);
      costs.record_step(streams, drafts, plain * (1 + cost * drafts) + (step % 17 == 0 ? 50 : 0));
      costs.record_head_pass(0.15 * plain);
    }
    EXPECT_NEAR(costs.row(streams), cost, (0.03 + 0.1 * cost) / streams);
    EXPECT_NEAR(costs.head_pass(streams), 0.15, 0.02);
  }
}

TEST(RoundBudget, DraftsStopNearTheBestDepthAndNeverLose) {
  for (const double acceptance : {0.0, 0.3, 0.6, 0.8, 0.95}) {
    for (const double cost : {0.05, 0.25, 0.5, 1.0}) {
      const auto speed = [&](int depth) {
        return (1 - std::pow(acceptance, depth + 1)) / (1 - acceptance) / (1 + cost * depth);
      };
      RoundBudget budget(1, cost);
      int depth = 0;
      for (double chance = acceptance; depth < 7 && budget.is_worth(chance); chance *= acceptance, ++depth)
        budget.add_draft(chance);
      EXPECT_GE(speed(depth), 1);
      for (int other = 0; other <= 7; ++other) EXPECT_GT(speed(depth), 0.96 * speed(other));
    }
  }
}

}  // namespace
}  // namespace tandem
