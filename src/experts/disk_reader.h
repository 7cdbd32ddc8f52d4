#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <span>
#include <thread>

#include "experts/store.h"

namespace tandem {

// Brings experts from the checkpoint's own files into a few slots of RAM, packed. Its threads each read a piece with
// the page cache bypassed, and pack it while it is in their core's cache. A slot keeps its expert until it is needed
// again.
//
// Its functions are for one thread.
class DiskReader {
 public:
  // Gets experts of one layer, and where each one's slices lie, one after the other, until it returns.
  using Use = std::function<void(std::span<const int> experts, std::span<const std::byte* const> packed)>;

  // `memory` has room for `slots` of the store's largest expert.
  DiskReader(const ExpertStore& store, Buffer memory, int slots);

  // What it takes beside that memory.
  static size_t buffer_bytes();

  // Each of these two replaces all that was asked for before. Guesses get little of the disk at a time, so that wrong
  // ones hardly delay the picks.
  void guess(std::vector<ExpertId> experts);
  // The picks are of one layer. `likely` follow them, as far as there are slots.
  void want(std::vector<ExpertId> picks, std::span<const ExpertId> likely);
  // Hands the picks over in their order, up to `at_once` at a time. Throws Error if one cannot be read at a second try.
  void deliver(size_t at_once, const Use& use);

  // Totals of the picks that had to be read, and of the wait for them.
  [[nodiscard]] double bytes() const { return bytes_; }
  [[nodiscard]] double waited_seconds() const { return waited_seconds_; }

 private:
  struct Slot {
    std::byte* memory;
    std::optional<ExpertId> expert;
    int unfinished = 0;  // pieces, waiting or being read
    std::string failure;
    bool is_new = false;  // not yet delivered
    uint64_t last_used = 0;
  };
  // Rows of one of an expert's matrices. Gate's and up's are of one slice, and down's of all.
  struct Piece {
    Slot* slot;
    ExpertId expert;
    const MatrixSource ExpertSource::* source;
    const Matrix ExpertSlice::* matrix;
    int slice;
    int first_row;  // in that slice's matrix
    int rows;
  };

  void ask(std::vector<ExpertId> experts, size_t picks, int readers);
  Slot* slot_of(ExpertId id);
  [[nodiscard]] bool is_due(const Slot& slot) const;
  void start_reads();
  void start_read(Slot& slot, ExpertId id);
  Slot& await(ExpertId id, std::unique_lock<std::mutex>& lock);
  void read(const Piece& piece, ReadBuffer& buffer) const;
  void work(const std::stop_token& stop);

  const ExpertStore& store_;
  Buffer memory_;
  std::vector<ExpertId> upcoming_;  // the first have slots
  size_t picks_ = 0;                // of those, which come first
  uint64_t uses_ = 0;
  double bytes_ = 0;
  double waited_seconds_ = 0;

  std::mutex mutex_;
  std::condition_variable_any asked_;
  std::condition_variable finished_;
  std::vector<Slot> slots_;
  std::deque<Piece> pieces_;
  int reading_ = 0;
  int most_reading_ = 0;
  std::vector<std::jthread> threads_;
};

}  // namespace tandem
