#pragma once

// Views of activations and attention state in a back end's memory. None owns what it points to.

#include <cstddef>
#include <cstdint>

#include "formats/numbers.h"

namespace tandem {

inline constexpr int kPageTokens = 128;
// The most rows of one sequence that may be taken back after a step: a token and its drafts.
inline constexpr int kMostTentativeRows = 8;

// FP32 activations, a row per token.
struct Rows {
  float* data = nullptr;
  int count = 0;
  int width = 0;
  int stride = 0;

  [[nodiscard]] TANDEM_INLINE float* row(int index) const { return data + static_cast<size_t>(index) * stride; }
  [[nodiscard]] TANDEM_INLINE Rows columns(int first, int how_many) const {
    return {data + first, count, how_many, stride};
  }
  [[nodiscard]] TANDEM_INLINE Rows rows(int first, int how_many) const { return {row(first), how_many, width, stride}; }
};

struct Copy {
  void* destination;
  const void* source;
  size_t bytes;
  bool pinned = true;  // the source, if it is in RAM; all of it then lies in one pinned piece
};

// One row of a ragged batch. The rows of a sequence are adjacent and in order.
struct StepToken {
  int32_t id;
  int32_t position;
  int32_t slot;         // the sequence's fixed-size state, and its row of the page table
  int32_t rows_before;  // of the same sequence, in this step
  int32_t rows_after;
  // These two are alike in all rows of a sequence, and are explained at Segment.
  int16_t tentative = 0;
  int16_t unsettled = 0;
};

// The rows that one sequence has in a step.
struct StepSegment {
  int rows;
  int slot;
  int position;  // of the first

  [[nodiscard]] TANDEM_INLINE int end() const { return position + rows; }
};

// Asks for a copy of a sequence's ring buffers and recurrent state, as they are after one row of a step.
struct SnapshotTarget {
  int row;
  std::byte* snapshot;  // in mapped memory, and laid out like the start of a slot
};

// One forward pass over a ragged batch: its tokens, and the page table of the KV cache. Neither changes once the
// embedding has started, so kernels may read them early.
struct Step {
  const StepToken* tokens = nullptr;
  int count = 0;
  int position_limit = 0;               // above every position of this step, and of its replays
  const int32_t* page_table = nullptr;  // [slot, pages_per_slot]
  int pages_per_slot = 0;
  const SnapshotTarget* snapshots = nullptr;  // in mapped memory, and in order of row
  int snapshot_count = 0;
  const StepSegment* segments = nullptr;  // in host memory and in order; attention chooses its kernels by them
  int segment_count = 0;
  // The step may be replayed with other segments of as many rows in all, so no kernel may be chosen by their lengths.
  bool repeatable = false;

  // The first snapshot that is taken after this row or a later one. If there is none, its row is past the step.
  [[nodiscard]] TANDEM_INLINE SnapshotTarget snapshot_from(int row) const {
    for (int index = 0; index < snapshot_count; ++index) {
      if (snapshots[index].row >= row) return snapshots[index];
    }
    return {INT32_MAX, nullptr};
  }

  // Calls take(part, first_row) for each segment that `is_long`, and take_rest(part, first_row) for each run of
  // segments between those. A part is a step of only those rows.
  template <class IsLong, class Take, class TakeRest>
  void split(const IsLong& is_long, const Take& take, const TakeRest& take_rest) const {
    const auto stands_alone = [&](const StepSegment& segment) { return !repeatable && is_long(segment); };
    for (int next = 0, first_row = 0; next < segment_count;) {
      Step part = *this;
      part.tokens += first_row;
      part.segments += next;
      part.count = part.segment_count = 0;
      const bool alone = stands_alone(segments[next]);
      do {
        part.count += segments[next++].rows;
        ++part.segment_count;
      } while (!alone && next < segment_count && !stands_alone(segments[next]));
      if (alone) part.position_limit = part.segments->end();
      if (alone) {
        take(part, first_row);
      } else {
        take_rest(part, first_row);
      }
      first_row += part.count;
    }
  }
};

inline constexpr int kCacheScaleRun = 64;

// State that grows with a sequence: an entry for every `ratio` tokens. An entry is E4M3 codes for its first `fp8_width`
// columns, BF16 for the others, and then an E8M0 scale for each kCacheScaleRun codes. Every value is exact in BF16.
struct PagedCache {
  std::byte* base = nullptr;  // this cache's part of page 0
  size_t page_bytes = 0;
  int width = 0;
  int ratio = 0;  // divides kPageTokens; 0 where there is no cache
  int fp8_width = 0;

  [[nodiscard]] TANDEM_INLINE int entry_bytes() const {
    return 2 * width - fp8_width + round_up(fp8_width / kCacheScaleRun, 16);
  }
  // Counts the entry that the token at `position` completes.
  [[nodiscard]] TANDEM_INLINE int entries_at(int position) const { return ratio > 0 ? (position + 1) / ratio : 0; }
  [[nodiscard]] TANDEM_INLINE std::byte* entry(const Step& step, int slot, int index) const {
    const int token = index * ratio;
    const size_t page = step.page_table[static_cast<size_t>(slot) * step.pages_per_slot + token / kPageTokens];
    return base + page * page_bytes + static_cast<size_t>(token % kPageTokens / ratio) * entry_bytes();
  }

  [[nodiscard]] TANDEM_INLINE static uint8_t* code_at(std::byte* entry, int column) {
    return reinterpret_cast<uint8_t*>(entry) + column;
  }
  [[nodiscard]] TANDEM_INLINE Bf16* bf16_at(std::byte* entry, int column) const {
    return reinterpret_cast<Bf16*>(entry + (2 * column - fp8_width));
  }
  [[nodiscard]] TANDEM_INLINE uint8_t* scale_at(std::byte* entry, int column) const {
    return code_at(entry, 2 * width - fp8_width + column / kCacheScaleRun);
  }
};

// Rows of a sequence's latest tokens. Those of this step are in `fresh`. Earlier ones are in a ring, which
// Backend::remember() brings up to date once the step has read it, and copies to the step's snapshots.
struct RecentRows {
  std::byte* ring = nullptr;  // slot 0's
  size_t slot_bytes = 0;
  int capacity = 0;   // rows that a step may read; 0 where there is no ring
  int row_bytes = 0;  // a multiple of 16
  std::byte* fresh = nullptr;
  size_t fresh_stride = 0;       // bytes
  int64_t snapshot_offset = -1;  // of the ring; -1 if a new page needs none of its rows
  int slack = 0;                 // further rows, so that those which are taken back overwrite none that is still needed

  [[nodiscard]] TANDEM_INLINE int ring_rows() const { return capacity + slack; }
  template <class T>
  [[nodiscard]] RecentRows with_fresh(T* rows, size_t stride) const {
    return {
        ring, slot_bytes, capacity, row_bytes, reinterpret_cast<std::byte*>(rows), stride * sizeof(T), snapshot_offset,
        slack};
  }
  [[nodiscard]] TANDEM_INLINE std::byte* in_ring(const StepToken& token, int position) const {
    return ring + token.slot * slot_bytes + static_cast<size_t>(position % ring_rows()) * row_bytes;
  }
  [[nodiscard]] TANDEM_INLINE std::byte* in_snapshot(const SnapshotTarget& target, int position) const {
    return target.snapshot + snapshot_offset + static_cast<size_t>(position % ring_rows()) * row_bytes;
  }
  // The row `back` tokens before row `index` of the step, which is `token`.
  template <class T>
  [[nodiscard]] TANDEM_INLINE T* row(const StepToken& token, int index, int back) const {
    return reinterpret_cast<T*>(back <= token.rows_before ? fresh + (index - back) * fresh_stride
                                                          : in_ring(token, token.position - back));
  }
};

// What a linear attention layer keeps of a sequence. Each token rewrites it, so the operation that does so also makes
// the step's snapshots.
struct RecurrentState {
  std::byte* first = nullptr;  // slot 0's
  size_t slot_bytes = 0;
  size_t snapshot_offset = 0;

  [[nodiscard]] TANDEM_INLINE float* of_slot(int slot) const {
    return reinterpret_cast<float*>(first + slot * slot_bytes);
  }
  [[nodiscard]] TANDEM_INLINE float* in_snapshot(const SnapshotTarget& target) const {
    return reinterpret_cast<float*>(target.snapshot + snapshot_offset);
  }
};

}  // namespace tandem
