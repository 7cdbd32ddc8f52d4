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
  constexpr int kTopLevel = SplitChoice::kTopLevel;
  for (int layer = 0; layer < store.layer_count(); ++layer) {
    const ExpertTable table = store.ram_table(layer);
    most_picks_ = std::max(most_picks_, table.picks);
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
      most_tail_bytes_[level] = std::max(most_tail_bytes_[level], cut.tail_bytes);
    }
  }
}

size_t TailSplit::layer_bytes(const Job& job) const {
  return (job.choice.guessed_tails() + job.tokens * most_picks_) * most_tail_bytes_[job.choice.level];
}

int TailSplit::layers_with_room(const Job& job) const {
  return static_cast<int>(std::min<size_t>(staging_.size() / layer_bytes(job), store_.layer_count()));
}

TailFetch TailSplit::fetch_of(const Job& job, const Pick* picks) const {
  const ExpertTable on_gpu = store_.gpu_table(job.layer);
  const int pick_count = job.tokens * on_gpu.picks;
  TailFetch fetch{.on_gpu = on_gpu,
                  .in_ram = store_.ram_slices_on_gpu(job.layer),
                  .tails = cut_of(job).tails.data(),
                  .picks = picks,
                  .pick_count = picks != nullptr ? pick_count : 0,
                  .staging = staging_.data(),
                  .fetched = fetched_.get()};
  if (const int layers = layers_with_room(job); layers == 0) {
    fetch.end_expert = static_cast<int>(std::min<size_t>(staging_.size() / cut_of(job).tail_bytes, on_gpu.experts));
  } else {
    fetch.staging += job.layer % layers * layer_bytes(job);
    if (job.guesses == nullptr) return fetch;
    fetch.guesses = job.guesses;
    fetch.guess_count = pick_count;
    fetch.guessed_tails = job.choice.guessed_tails();
  }
  return fetch;
}

void TailSplit::fetch_guessed(const Job& job) {
  if (cut_of(job).tail_bytes == 0) return;
  if (const TailFetch fetch = fetch_of(job, nullptr); fetch.guessed_tails > 0) gpu_.h2d()->start_fetch(fetch);
}

void TailSplit::start_fetch(const Job& job, const Pick* picks) {
  if (cut_of(job).tail_bytes > 0) gpu_.h2d()->start_fetch(fetch_of(job, picks));
}

void TailSplit::add_tails(const Job& job, Rows x, const Pick* picks, Rows out) {
  if (cut_of(job).tail_bytes == 0) return;
  TailFetch fetch = fetch_of(job, picks);
  ExpertTable table = fetch.on_gpu;
  table.slices = fetch.fetched;
  table.shapes = fetch.tails;
  for (const int round_experts = fetch.end_expert;;) {
    gpu_.h2d()->join_fetch();
    gpu_.add_experts(table, x, picks, out);
    if (round_experts == 0 || fetch.end_expert >= table.experts) return;
    fetch.first_expert += round_experts;
    fetch.end_expert += round_experts;
    gpu_.h2d()->mark_fetch();
    gpu_.h2d()->start_fetch(fetch);
  }
}

ExpertTable TailSplit::fronts(const Job& job) const {
  ExpertTable table = store_.miss_table(job.layer);
  table.shapes = cut_of(job).fronts.data();
  return table;
}

StagedTail TailSplit::find_tail(const Job& job, int expert, int pick, std::span<const int> guessed) const {
  const Cut& cut = cut_of(job);
  // The last layer's may not have arrived yet, and a later layer may have taken this one's turn.
  if (cut.tail_bytes == 0 || job.layer + 1 >= store_.model_layers() ||
      job.layer + layers_with_room(job) < store_.model_layers())
    return {};
  const TailFetch fetch = fetch_of(job, nullptr);
  const auto guess = std::ranges::find(guessed, expert) - guessed.begin();
  const auto place =
      guess < std::min<ptrdiff_t>(std::ssize(guessed), fetch.guessed_tails) ? guess : fetch.guessed_tails + pick;
  return {fetch.staging + place * cut.tail_bytes, cut.tails.data()};
}

}  // namespace tandem
