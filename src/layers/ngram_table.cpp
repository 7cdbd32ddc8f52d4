#include "layers/ngram_table.h"

#include <algorithm>

#include "base/error.h"

namespace tandem {
namespace {

// An SSD needs about this many reads under way to reach its best rate.
constexpr int kReaderThreads = 32;

}  // namespace

void NgramTable::allocate(Backend& backend, int tokens) {
  hash_ = spec_.make_hash();
  const auto rows = static_cast<uint64_t>(stored_.rows());
  bool fits = std::ssize(hash_.multipliers) == spec_.ngram_tokens && std::ssize(hash_.sizes) == spec_.heads &&
              std::ssize(hash_.offsets) == spec_.heads &&
              (hash_.classes.empty() || hash_.padding < std::ssize(hash_.classes));
  for (int head = 0; fits && head < spec_.heads; ++head)
    fits = hash_.sizes[head] > 0 && hash_.sizes[head] <= rows && hash_.offsets[head] <= rows - hash_.sizes[head];
  if (!fits) {
    fail("{}: the n-grams' hash does not fit the {} rows of tensor {}; use the config that came with these weights",
         stored_.first_tensor().file, rows, stored_.first_tensor().name);
  }
  staged_ = {backend.allocate_mapped(ram_bytes(tokens))};
  readers_ = std::make_unique<BlockingPool>(kReaderThreads);
}

void NgramTable::start_reading(std::span<const Segment> segments) {
  readers_->drop_tasks();  // of a step that stopped before it needed them
  rows_.clear();
  std::vector<int32_t> seen;
  for (const Segment& segment : segments) {
    ensure(std::ssize(segment.earlier_tokens) == segment.position, "a segment has its sequence's earlier tokens");
    seen.assign(segment.earlier_tokens.end() - std::min(segment.position, spec_.ngram_tokens),
                segment.earlier_tokens.end());
    for (const int32_t token : segment.tokens) {
      rows_.resize(rows_.size() + spec_.heads);
      hash_.find_rows(seen, token, &rows_[rows_.size() - spec_.heads]);
      seen.push_back(token);
    }
  }
  readers_->start(static_cast<int>(rows_.size()), [this](int index) {
    thread_local ReadBuffer buffer;
    stored_.read(rows_[index], buffer, staged_.get() + static_cast<size_t>(index) * stored_.columns());
  });
}

void NgramTable::fetch(Backend& backend, Rows out) const {
  ensure(out.stride == width(), "n-grams' rows have no gaps");
  const auto await = [this] { readers_->await(); };
  HostLink* link = backend.host_link();
  if (link != nullptr) {
    link->await_host(await);
  } else {
    await();
  }
  const Copy copy{out.data, staged_.get(), ram_bytes(out.count)};
  backend.copy_words({&copy, 1});
}

}  // namespace tandem
