#include "tools/plan/variants.h"

#include <gtest/gtest.h>

namespace tandem {
namespace {

// Each is its bits a weight and its decode speed, or 0 where it does not fit.
size_t best_of(std::initializer_list<std::pair<double, double>> figures) {
  std::vector<VariantPlan> variants;
  for (const auto& [bits, speed] : figures) {
    VariantPlan& variant = variants.emplace_back(VariantPlan{.bits_per_weight = bits});
    variant.forecast.suits_agents = speed > 0;
    variant.forecast.decode.tokens_per_second = speed;
  }
  return best_variant(variants);
}

TEST(BestVariant, IsTheLargestThatFitsAndIsWorthItsSize) {
  EXPECT_EQ(best_of({{2, 90}, {4.8, 60}, {8.5, 40}, {16, 25}}), 2);
  EXPECT_EQ(best_of({{2, 50}, {4.8, 30}, {6.5, 21}, {8.5, 15}}), 2);
  EXPECT_EQ(best_of({{2, 12}, {3.4, 9}, {4.8, 7}, {8.5, 4}}), 2);
  EXPECT_EQ(best_of({{2, 12}, {3.4, 9}, {4.8, 0}}), 1);
  EXPECT_EQ(best_of({{2, 0}, {4.8, 0}}), 0);
}

}  // namespace
}  // namespace tandem
