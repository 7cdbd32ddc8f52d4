#include "layers/tensor_parallel.h"

#include <gtest/gtest.h>

#include <vector>

namespace tandem {
namespace {

std::vector<Range> heads_by_rank(const HeadGroups& layout, int ranks) {
  std::vector<Range> heads;
  for (int rank = 0; rank < ranks; ++rank) {
    const RankHeads share = range_for({rank, ranks}, layout);
    heads.push_back(share.idle ? Range{} : share.heads);
  }
  return heads;
}

TEST(Shares, WholeGroupsComeFirstAndThenReplicas) {
  const HeadGroups minimax{8, 6};
  EXPECT_EQ(heads_by_rank(minimax, 3), (std::vector<Range>{{0, 18}, {18, 18}, {36, 12}}));
  EXPECT_EQ(range_for({5, 16}, minimax).groups, (Range{2, 1}));
  EXPECT_EQ(range_for({5, 16}, minimax).heads, (Range{15, 3}));
  EXPECT_EQ(heads_by_rank({1, 3, 2}, 3), (std::vector<Range>{{0, 2}, {2, 1}, {}}));
}

void expect_a_partition(const HeadGroups& layout, int ranks) {
  int next = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    const auto [groups, heads, idle] = range_for({rank, ranks}, layout);
    const Range of_groups = groups.times(layout.heads_each);
    ASSERT_FALSE(heads.empty());
    ASSERT_TRUE(heads.first >= of_groups.first && heads.end() <= of_groups.end());
    ASSERT_TRUE(groups.count == 1 || heads == of_groups);
    ASSERT_TRUE(heads.first % layout.head_unit == 0 && groups.first % layout.group_unit == 0);
    if (idle) continue;
    ASSERT_EQ(heads.first, next);
    next = heads.end();
  }
  ASSERT_EQ(next, layout.groups * layout.heads_each);
}

TEST(Shares, EveryHeadIsComputedOnceAndCutsFallOnUnits) {
  for (int groups = 1; groups <= 9; ++groups) {
    for (int heads_each = 1; heads_each <= 12; ++heads_each) {
      for (int ranks = 1; ranks <= 20; ++ranks) {
        for (const auto& [head_unit, group_unit] : {std::pair{1, 1}, {2, 1}, {8, 1}, {1, 4}, {4, 2}}) {
          ASSERT_NO_FATAL_FAILURE(expect_a_partition({groups, heads_each, head_unit, group_unit}, ranks))
              << groups << " groups of " << heads_each << " on " << ranks;
        }
      }
    }
  }
}

}  // namespace
}  // namespace tandem
