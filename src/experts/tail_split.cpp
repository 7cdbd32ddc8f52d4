#include "experts/tail_split.h"

#include <algorithm>
#include <cmath>

namespace tandem {

TailSplit::TailSplit(const ExpertStore& store, Backend& gpu, std::span<std::byte> staging)
    : store_(store),
      gpu_(gpu),
      staging_(staging),
      fetched_{gpu.allocate(store.largest_table_entries() * sizeof(ExpertSlice))},
      cuts_(store.layer_count()) {
  for (int layer = 0; layer < store.layer_count(); ++layer) {
    const ExpertTable table = store.ram_table(layer);
    for (int level = 0; level <= kTopLevel; ++level) {
      Cut& cut = cuts_[layer][level];
      for (const ExpertSlice& whole : std::span(table.shapes, table.slice_count)) {
        const int width = whole.gate.rows;
        const int unit = cut_columns(whole.down.format);
        const int units = static_cast<int>(std::lround(1.0 * ceil_div(width, unit) * (kTopLevel - level) / kTopLevel));
        const int front_width = std::min(width, units * unit);
        ExpertSlice front = whole;
        ExpertSlice tail = whole;
        front.gate.rows = front.up.rows = front.down.columns = front_width;
        tail.gate.rows = tail.up.rows = width - front_width;
        tail.down = whole.down.tail_shape(front_width);
        front.down.panel_bytes -= tail.down.panel_bytes;
        cut.fronts.push_back(front);
        cut.tails.push_back(tail);
        cut.tail_bytes += tail.bytes();
      }
    }
  }
}

int TailSplit::highest_level(int tokens) const {
  int level = kTopLevel;
  for (int layer = 0; layer < store_.layer_count(); ++layer) {
    const size_t picks = static_cast<size_t>(tokens) * store_.layer(layer).picks;
    if (picks > kMaxFetchedPicks) return 0;
    while (std::min(picks, store_.layer(layer).experts.size()) * cuts_[layer][level].tail_bytes > staging_.size())
      --level;
  }
  return level;
}

void TailSplit::start_fetch(int layer, int level, const Pick* picks, int tokens) {
  const Cut& cut = cuts_[layer][level];
  if (cut.tail_bytes == 0) return;
  const ExpertTable on_gpu = store_.gpu_table(layer);
  gpu_.h2d()->start_fetch({on_gpu, store_.ram_slices_on_gpu(layer), cut.tails.data(), picks, tokens * on_gpu.picks,
                           staging_.data(), fetched_.get()});
}

void TailSplit::add_tails(int layer, int level, Rows x, const Pick* picks, Rows out) {
  const Cut& cut = cuts_[layer][level];
  if (cut.tail_bytes == 0) return;
  ExpertTable table = store_.gpu_table(layer);
  table.slices = fetched_.get();
  table.shapes = cut.tails.data();
  gpu_.h2d()->join_fetch();
  gpu_.add_experts(table, x, picks, out);
}

ExpertTable TailSplit::fronts(int layer, int level) const {
  ExpertTable table = store_.miss_table(layer);
  table.shapes = cuts_[layer][level].fronts.data();
  return table;
}

}  // namespace tandem
