#include "experts/store.h"

#include <gtest/gtest.h>

#include "checkpoint/dummy.h"
#include "weights/published.h"

namespace tandem {
namespace {

Workers on_nodes(const std::vector<int>& workers_by_node) {
  Workers workers;
  for (const int count : workers_by_node)
    workers.push_back({static_cast<int>(workers.size()), std::vector<int>(count)});
  return workers;
}

// In BF16.
int add_test_layer(ExpertStore& store, Checkpoint& checkpoint, int experts, int width, int hidden = 64) {
  const MatrixSource gate = find_matrix(checkpoint, "gate", width, hidden, {});
  return store.add_layer({.experts = std::vector<ExpertSource>(
                              experts, {gate, gate, find_matrix(checkpoint, "down", hidden, width, {})})});
}

std::vector<int> slice_widths(int width, const std::vector<int>& workers_by_node) {
  const auto checkpoint = make_dummy_checkpoint();
  ExpertStore store(on_nodes(workers_by_node));
  const ExpertTable table = store.ram_table(add_test_layer(store, *checkpoint, 1, width));
  std::vector<int> widths;
  for (const ExpertSlice& slice : std::span(table.shapes, table.slice_count)) widths.push_back(slice.gate.rows);
  return widths;
}

TEST(ExpertStore, ASliceIsAsWideAsItsShareOfTheWorkers) {
  EXPECT_EQ(slice_widths(2048, {15, 15}), (std::vector{1024, 1024}));
  EXPECT_EQ(slice_widths(2048, {8, 8, 7, 7}), (std::vector{512, 512, 512, 512}));
  EXPECT_EQ(slice_widths(768, {8, 8, 8, 8}), (std::vector{256, 256, 128, 128}));
  EXPECT_EQ(slice_widths(2048, {12, 4}), (std::vector{1536, 512}));
  EXPECT_EQ(slice_widths(304, {60, 1}), (std::vector{256, 48}));
  EXPECT_EQ(slice_widths(256, {2, 2, 2, 2}), (std::vector{128, 128}));
}

TEST(ExpertStore, EveryNodeHoldsAnEqualShareWhateverTheWidth) {
  constexpr int kCount = 160;
  constexpr int kHiddenSize = 128;
  for (int nodes = 2; nodes <= 8; ++nodes) {
    for (const int width : {256, 768, 1408, 1536, 2048}) {
      SCOPED_TRACE(testing::Message() << nodes << " nodes, width " << width);
      const auto checkpoint = make_dummy_checkpoint();
      ExpertStore store(on_nodes(std::vector(nodes, 8)));
      add_test_layer(store, *checkpoint, kCount, width, kHiddenSize);
      store.place(nullptr, {});
      const BytesByNode held = bytes_by_node(store.ram_regions());
      ASSERT_EQ(std::ssize(held), nodes);
      const double expert_bytes = 3.0 * width * kHiddenSize * sizeof(Bf16);
      for (const auto& [node, bytes] : held) EXPECT_NEAR(bytes, kCount * expert_bytes / nodes, expert_bytes);
    }
  }
}

TEST(ExpertStore, ThePlanLeavesOutWhatIsOnTheGpuOnly) {
  const auto checkpoint = make_dummy_checkpoint();
  ExpertStore store(on_nodes({4, 4, 4, 4}));
  add_test_layer(store, *checkpoint, 6, 128, 128);
  BytesByNode bytes;
  store.add_bytes_by_node({.gpu_only = 3}, bytes);
  constexpr size_t kExpertBytes = sizeof(Bf16) * 3 * 128 * 128;
  EXPECT_EQ(bytes, (BytesByNode{{0, kExpertBytes}, {1, kExpertBytes}, {3, kExpertBytes}}));
}

}  // namespace
}  // namespace tandem
