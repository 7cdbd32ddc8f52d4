#include "experts/store.h"

#include <gtest/gtest.h>

#include "checkpoint/dummy.h"
#include "weights/published.h"

namespace tandem {
namespace {

std::vector<int> slice_widths(int width, const std::vector<int>& workers_by_node) {
  const auto checkpoint = make_dummy_checkpoint();
  Workers workers;
  for (const int count : workers_by_node) workers.push_back({0, std::vector<int>(count)});
  ExpertStore store(workers);
  const MatrixSource gate = find_matrix(*checkpoint, "gate", width, 64, {});
  const ExpertTable table =
      store.ram_table(store.add_layer({.experts = {{gate, gate, find_matrix(*checkpoint, "down", 64, width, {})}}}));
  std::vector<int> widths;
  for (const ExpertSlice& slice : std::span(table.shapes, table.slice_count)) widths.push_back(slice.gate.rows);
  return widths;
}

TEST(ExpertStore, ASliceIsAsWideAsItsShareOfTheWorkers) {
  EXPECT_EQ(slice_widths(2048, {15, 15}), (std::vector{1024, 1024}));
  EXPECT_EQ(slice_widths(2048, {8, 8, 7, 7}), (std::vector{512, 640, 384, 512}));
  EXPECT_EQ(slice_widths(2048, {12, 4}), (std::vector{1536, 512}));
  EXPECT_EQ(slice_widths(304, {60, 1}), (std::vector{256, 48}));
  EXPECT_EQ(slice_widths(256, {2, 2, 2, 2}), (std::vector{128, 128}));
}

}  // namespace
}  // namespace tandem
