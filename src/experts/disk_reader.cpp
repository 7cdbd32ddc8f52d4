#include "experts/disk_reader.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "base/topology.h"

namespace tandem {
namespace {

// Enough to keep an SSD busy while some of them pack.
constexpr int kThreads = 24;
constexpr int kThreadsForGuesses = 2;
constexpr size_t kPieceBytes = size_t{512} << 10;

int piece_rows(const MatrixSource& source) {
  return round_up<int>(kPieceBytes * kPanelRows / source.shape().panel_bytes + 1, kFp8ScaleSpan);
}

}  // namespace

DiskReader::DiskReader(const ExpertStore& store, Buffer memory, int slots) : store_(store), memory_(std::move(memory)) {
  for (int slot = 0; slot < slots; ++slot) slots_.push_back({memory_.get() + slot * store.largest_expert_bytes()});
  for (int thread = 0; thread < kThreads; ++thread)
    threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

size_t DiskReader::buffer_bytes() { return kThreads * (size_t{2} << 20); }

void DiskReader::guess(std::vector<ExpertId> experts) { ask(std::move(experts), 0, kThreadsForGuesses); }

void DiskReader::want(std::vector<ExpertId> picks, std::span<const ExpertId> likely) {
  const size_t count = picks.size();
  picks.insert(picks.end(), likely.begin(), likely.end());
  ask(std::move(picks), count, kThreads);
}

void DiskReader::ask(std::vector<ExpertId> experts, size_t picks, int readers) {
  if (experts.empty() && upcoming_.empty()) return;
  const std::lock_guard lock(mutex_);
  upcoming_ = std::move(experts);
  picks_ = picks;
  most_reading_ = readers;
  std::erase_if(pieces_, [&](const Piece& piece) {
    if (is_due(*piece.slot)) return false;
    piece.slot->expert.reset();
    --piece.slot->unfinished;
    return true;
  });
  start_reads();
}

DiskReader::Slot* DiskReader::slot_of(ExpertId id) {
  const auto found = std::ranges::find(slots_, std::optional(id), &Slot::expert);
  return found != slots_.end() ? &*found : nullptr;
}

// Only as many as there are slots count, so the next to be delivered always gets one.
bool DiskReader::is_due(const Slot& slot) const {
  const std::span due = std::span(upcoming_).first(std::min(upcoming_.size(), slots_.size()));
  return slot.expert && std::ranges::count(due, *slot.expert) > 0;
}

void DiskReader::start_reads() {
  for (const ExpertId id : std::span(upcoming_).first(std::min(upcoming_.size(), slots_.size()))) {
    if (slot_of(id) != nullptr) continue;
    Slot* oldest = nullptr;
    for (Slot& slot : slots_) {
      if (slot.unfinished == 0 && (oldest == nullptr || slot.last_used < oldest->last_used) && !is_due(slot))
        oldest = &slot;
    }
    if (oldest == nullptr) break;
    start_read(*oldest, id);
  }
  asked_.notify_one();
}

void DiskReader::start_read(Slot& slot, ExpertId id) {
  slot = {.memory = slot.memory, .expert = id, .is_new = true, .last_used = ++uses_};
  const ExpertTable table = store_.ram_table(id.layer);
  const auto add_pieces = [&](const MatrixSource ExpertSource::* source, const Matrix ExpertSlice::* matrix,
                              int slice) {
    const int rows = (table.shapes[slice].*matrix).rows;
    const int each = piece_rows(store_.layer(id.layer).experts[id.expert].*source);
    for (int first = 0; first < rows; first += each, ++slot.unfinished)
      pieces_.push_back({&slot, id, source, matrix, slice, first, std::min(each, rows - first)});
  };
  for (int slice = 0; slice < table.slice_count; ++slice) {
    add_pieces(&ExpertSource::gate, &ExpertSlice::gate, slice);
    add_pieces(&ExpertSource::up, &ExpertSlice::up, slice);
  }
  add_pieces(&ExpertSource::down, &ExpertSlice::down, 0);
}

DiskReader::Slot& DiskReader::await(ExpertId id, std::unique_lock<std::mutex>& lock) {
  for (bool has_failed = false;; has_failed = true) {
    Slot* slot = nullptr;
    finished_.wait(lock, [&] {
      start_reads();
      slot = slot_of(id);
      return slot != nullptr && slot->unfinished == 0;
    });
    if (slot->failure.empty()) return *slot;
    slot->expert.reset();
    if (has_failed) fail("an expert could not be read from disk: {}", slot->failure);
  }
}

void DiskReader::deliver(size_t at_once, const Use& use) {
  while (picks_ > 0) {
    const size_t count = std::min({at_once, picks_, ceil_div<size_t>(slots_.size(), 2)});
    std::vector<int> experts;
    std::vector<const std::byte*> packed;
    const double start = monotonic_seconds();
    std::unique_lock lock(mutex_);
    for (const ExpertId id : std::span(upcoming_).first(count)) {
      Slot& slot = await(id, lock);
      slot.last_used = ++uses_;
      if (std::exchange(slot.is_new, false)) bytes_ += static_cast<double>(store_.expert_bytes(id.layer));
      experts.push_back(id.expert);
      packed.push_back(slot.memory);
    }
    lock.unlock();
    waited_seconds_ += monotonic_seconds() - start;
    use(experts, packed);
    lock.lock();
    upcoming_.erase(upcoming_.begin(), upcoming_.begin() + static_cast<ptrdiff_t>(count));
    picks_ -= count;
    start_reads();
  }
}

void DiskReader::read(const Piece& piece, ReadBuffer& buffer) const {
  const MatrixSource& source = store_.layer(piece.expert.layer).experts[piece.expert.expert].*piece.source;
  const ExpertTable table = store_.ram_table(piece.expert.layer);
  const bool is_down = piece.matrix == &ExpertSlice::down;
  int start = 0;  // of a slice, in the expert's width
  std::byte* place = piece.slot->memory;
  std::optional<PublishedRows> rows;
  for (int slice = 0; slice < table.slice_count; ++slice) {
    if (is_down || slice == piece.slice) {
      if (!rows) rows = source.read(piece.first_row + (is_down ? 0 : start), piece.rows, buffer);
      Matrix target = table.shapes[slice].at(place).*piece.matrix;
      target.rows = piece.rows;
      pack(*rows, source.first_column + (is_down ? start : 0), target,
           place + (target.panel(piece.first_row / kPanelRows) - place));
    }
    start += table.shapes[slice].gate.rows;
    place += table.shapes[slice].bytes();
  }
}

// Each wakes the next, which spares the asking thread that time.
void DiskReader::work(const std::stop_token& stop) {
  unpin_current_thread();
  const UncachedReads uncached;
  ReadBuffer buffer;
  std::unique_lock lock(mutex_);
  while (asked_.wait(lock, stop, [&] { return !pieces_.empty() && reading_ < most_reading_; }) &&
         !stop.stop_requested()) {
    const Piece piece = pieces_.front();
    pieces_.pop_front();
    ++reading_;
    const int helpers = std::min<int>(2, static_cast<int>(pieces_.size()));
    lock.unlock();
    for (int woken = 0; woken < helpers; ++woken) asked_.notify_one();
    std::string failure;
    try {
      read(piece, buffer);
    } catch (const std::exception& error) {
      failure = error.what();
    }
    lock.lock();
    --reading_;
    if (!failure.empty()) piece.slot->failure = std::move(failure);
    if (--piece.slot->unfinished == 0) finished_.notify_one();
  }
}

}  // namespace tandem
