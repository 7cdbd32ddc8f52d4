// How idle prefixes leave the pages that are borrowed from the expert cache.

#include <gtest/gtest.h>

#include <algorithm>

#include "kv_cache/prefix_cache.h"

namespace tandem {
namespace {

constexpr int kOwnPages = 4;
constexpr int kUsualPages = 10;

class Trim : public testing::Test {
 protected:
  void start(int ram_pages) { cache = std::make_unique<PrefixCache>(100, PrefixPlan{true, ram_pages}); }
  static std::vector<int32_t> text(int id, int pages) { return std::vector(size_t{kPageTokens} * pages, id); }
  void converse(int id, int pages) {
    PrefixCache::Lease lease("");
    ASSERT_TRUE(cache->acquire(lease, {}, pages * kPageTokens, 0, moves));
    cache->publish(lease, text(id, pages));
    cache->release(lease);
  }
  int held_after(int trims) {
    while (trims-- > 0) cache->trim(kOwnPages, kUsualPages, moves);
    return static_cast<int>(std::ranges::count(cache->held_pages(), true));
  }
  int reusable_pages(int id, int pages) {
    return cache->reusable(PrefixCache::Lease(""), text(id, pages)) / kPageTokens;
  }

  std::unique_ptr<PrefixCache> cache;
  std::vector<StateMove> moves;
};

TEST_F(Trim, AConversationStaysBetweenItsTurnsAndThenMovesToRam) {
  start(100);
  converse(1, 60);
  EXPECT_EQ(held_after(3), 60);
  EXPECT_EQ(held_after(3), kOwnPages);
  EXPECT_EQ(moves.size(), 60 - kOwnPages);
  EXPECT_EQ(reusable_pages(1, 60), 60);
}

TEST_F(Trim, WhatRamCannotTakeIsForgottenOnlyOnceItIsStale) {
  start(20);
  converse(1, 60);
  EXPECT_EQ(held_after(1000), 40);
  EXPECT_EQ(reusable_pages(1, 60), 60);
  EXPECT_EQ(held_after(100), kOwnPages);
  EXPECT_EQ(reusable_pages(1, 60), kOwnPages + 20);
}

TEST_F(Trim, PagesThatCostNothingStayEvenBesideFreeOnes) {
  start(100);
  PrefixCache::Lease earlier("");
  ASSERT_TRUE(cache->acquire(earlier, {}, 1, 0, moves));
  converse(1, kOwnPages - 1);
  cache->release(earlier);
  EXPECT_EQ(held_after(100), kOwnPages - 1);
}

TEST_F(Trim, ManyShortPromptsDoNotFillThePool) {
  start(0);
  for (int id = 0; id < 30; ++id) converse(id, 2);
  EXPECT_EQ(held_after(1), kUsualPages);
  EXPECT_EQ(reusable_pages(29, 2), 2);
  EXPECT_EQ(reusable_pages(0, 2), 0);
}

}  // namespace
}  // namespace tandem
