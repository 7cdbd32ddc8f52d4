#include "kv_cache/prefix_store.h"

#include <gtest/gtest.h>

#include <array>

#include "backend/cpu/cpu_backend.h"
#include "backend/pinning.h"
#include "support/workers.h"

namespace tandem {
namespace {

TEST(PrefixStore, PagesAndSnapshotsComeBackFromEveryPiece) {
  ThreadPool pool(test::few_workers(1));
  const auto cpu = make_cpu_backend(pool, cpu::kReferenceKernels);
  KvCache state;
  state.declare_cache(512, 1, 0);
  state.declare_ring(16, 1024, true);
  state.allocate(*cpu, state.page_bytes(), 1);
  const size_t span_bytes = 2 * state.page_bytes() + state.snapshot_bytes();
  const int per_piece = static_cast<int>(kPinnedPieceBytes / span_bytes);
  const int spans = 2 * per_piece + 3;
  const PrefixPlan wanted{true, 2 * spans, spans, spans * span_bytes};
  PrefixStore store(*cpu, state, wanted);
  const PrefixPlan granted = PrefixStore::allocate(std::array{&store}, wanted);
  EXPECT_EQ(granted.ram_pages, wanted.ram_pages);
  EXPECT_EQ(granted.snapshots, wanted.snapshots);
  EXPECT_EQ(granted.bytes, wanted.bytes);

  const auto move = [&](const StateMove& one) {
    Step step;
    store.begin_step({&one, 1}, {}, step);
  };
  const std::span page(state.page(0), state.page_bytes());
  const std::span rings(state.slot(0), state.snapshot_bytes());
  const std::array edges{0, per_piece - 1, per_piece, 2 * per_piece - 1, 2 * per_piece, spans - 1};
  int mark = 0;
  for (const int span : edges) {
    for (const int index : {2 * span, 2 * span + 1}) {
      std::ranges::fill(page, std::byte(++mark));
      move({StateMove::kPageToRam, 0, index});
    }
    std::ranges::fill(rings, std::byte(++mark));
    const std::array orders{SnapshotOrder{0, span}};
    store.end_step(std::array{Segment{.snapshots = orders}});
  }
  mark = 0;
  for (const int span : edges) {
    for (const int index : {2 * span, 2 * span + 1}) {
      move({StateMove::kPageFromRam, index, 0});
      EXPECT_EQ(std::ranges::count(page, std::byte(++mark)), std::ssize(page)) << index;
    }
    move({StateMove::kSnapshotToSlot, span, 0});
    EXPECT_EQ(std::ranges::count(rings, std::byte(++mark)), std::ssize(rings)) << span;
  }
}

}  // namespace
}  // namespace tandem
