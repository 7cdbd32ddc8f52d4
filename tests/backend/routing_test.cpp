#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

using Routing = BackendTest;

// With this bias every biased score is negative, so masking a group with zero would pick from it.
TEST_P(Routing, PicksComeFromTheBestGroupsAndAreWeightedWithoutTheBias) {
  constexpr int kTokens = 9;
  constexpr int kPicks = 8;
  for (const auto& [experts, groups, kept] : {std::array{256, 8, 4}, {384, 1, 1}, {160, 40, 3}}) {
    const Floats logits = normal(size_t{kTokens} * experts, 2);
    Floats bias = normal(experts, 0.3F);
    for (float& value : bias) value -= 3;
    const Router router{RouterScore::kSigmoid, kPicks, true, 2.5F, upload(bias), nullptr, groups, kept};
    const Step step{upload(std::vector<StepToken>(kTokens)), kTokens};
    const Rows rows = upload_rows(logits, experts);
    Pick* picks = upload(std::vector<Pick>(size_t{kTokens} * kPicks));
    backend->run([&] { backend->route(step, router, rows, picks); });

    const int size = experts / groups;
    for (int token = 0; token < kTokens; ++token) {
      const auto score = [&](int expert) { return 1 / (1 + std::exp(-1.0 * logits[token * experts + expert])); };
      const auto biased = [&](int expert) { return score(expert) + bias[expert]; };
      std::vector members(groups, std::vector<int>(size));
      for (int group = 0; group < groups; ++group) {
        std::iota(members[group].begin(), members[group].end(), group * size);
        std::ranges::sort(members[group], std::greater{}, biased);
      }
      std::ranges::sort(members, std::greater{}, [&](const auto& best) { return biased(best[0]) + biased(best[1]); });
      std::vector<int> expected;
      for (int group = 0; group < kept; ++group) std::ranges::copy(members[group], std::back_inserter(expected));
      std::ranges::sort(expected, std::greater{}, biased);
      const double total = std::transform_reduce(expected.begin(), expected.begin() + kPicks, 0.0, std::plus{}, score);

      const std::vector<Pick> actual = download(picks + token * kPicks, kPicks);
      for (int i = 0; i < kPicks; ++i) {
        EXPECT_EQ(actual[i].expert, expected[i]) << experts << " experts";
        EXPECT_NEAR(actual[i].weight, 2.5 * score(expected[i]) / total, 1e-6);
      }
    }
  }
}

TANDEM_ON_EVERY_BACKEND(Routing);

}  // namespace
}  // namespace tandem::test
