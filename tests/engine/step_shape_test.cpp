#include "engine/runner/step_shape.h"

#include <gtest/gtest.h>

namespace tandem {
namespace {

// Each segment is its rows and its position.
StepShape shape_of(const std::vector<std::pair<int, int>>& segments, std::span<const SnapshotOrder> snapshots = {}) {
  static const std::vector<int32_t> kTokens(200);
  Batch batch;
  int rows = 0;
  for (const auto& [count, position] : segments) {
    batch.segments.push_back({.tokens = std::span(kTokens).first(count), .position = position, .snapshots = snapshots});
    batch.draws.push_back({(rows += count) - 1});
  }
  return StepShape(batch);
}

TEST(StepShape, UpTo128StreamsShareAGraphAndTeachTheCache) {
  for (const size_t streams : {1, 33, 128}) {
    const StepShape shape = shape_of(std::vector(streams, std::pair{1, 100'000}));
    EXPECT_TRUE(shape.repeatable);
    EXPECT_EQ(shape.experts.decoding.count(), streams);
  }
  const StepShape too_many = shape_of(std::vector(129, std::pair{1, 5}));
  EXPECT_FALSE(too_many.repeatable || too_many.experts.splits());
}

TEST(StepShape, SeveralTokensOfOneSequenceDecode) {
  const StepShape shape = shape_of({{4, 100'000}, {3, 9}});
  EXPECT_TRUE(shape.repeatable);
  EXPECT_EQ(shape.experts.decoding.count(), 7);
  EXPECT_EQ(shape.key(), shape_of({{1, 7}, {6, 50}}).key());
  EXPECT_NE(shape.key(), shape_of({{7, 7}}).key());
}

TEST(StepShape, AShortPromptBesideAStreamDoesNotTeach) {
  const StepShape early = shape_of({{60, 0}, {1, 900}});
  EXPECT_TRUE(early.repeatable);
  EXPECT_EQ(early.experts.decoding, std::bitset<kShortStepRows>().set(60));
  const StepShape deep = shape_of({{60, 100'000}, {1, 900}});
  EXPECT_TRUE(deep.experts.splits() && !deep.repeatable);
  EXPECT_FALSE(shape_of({{60, 0}}).experts.splits());
}

TEST(StepShape, OnlyASnapshotInMidStepNeedsKernelsOfItsOwn) {
  const SnapshotOrder order{.tokens = 256};
  EXPECT_TRUE(shape_of({{4, 252}}, {&order, 1}).repeatable);
  EXPECT_FALSE(shape_of({{4, 254}}, {&order, 1}).repeatable);
}

}  // namespace
}  // namespace tandem
