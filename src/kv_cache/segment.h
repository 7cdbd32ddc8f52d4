#pragma once

// What a step asks of the KV cache. The scheduler writes these down, and each rank carries them out.

#include <cstdint>
#include <span>

namespace tandem {

// Asks for a copy of what a sequence's slot holds after its first `tokens`, which fill whole pages.
struct SnapshotOrder {
  int tokens = 0;
  int snapshot = 0;
  bool at_branch = false;  // a later request is likely to resume just here
};

// A copy between the KV cache and the prefix cache's RAM.
struct StateMove {
  enum Kind : uint8_t { kPageToRam, kPageFromRam, kSnapshotToSlot };
  Kind kind;
  int from;
  int to;
};

// A page on the device, or a page or snapshot in the prefix cache's RAM.
struct StatePlace {
  enum Kind : uint8_t { kPage, kRamPage, kSnapshot };
  Kind kind;
  int index;
};

// The new tokens of one sequence.
struct Segment {
  std::span<const int32_t> tokens;
  int position = 0;  // of the first
  int slot = 0;
  std::span<const int32_t> pages;  // all of the sequence's, from its start
  std::span<const SnapshotOrder> snapshots;
  std::span<const int32_t> earlier_tokens;  // all `position` of them
  // The last rows, which may be taken back: the next segment then starts among them. A segment that has any takes no
  // snapshot.
  int tentative = 0;
  int unsettled = 0;  // tentative rows of the sequence's previous segment that were kept

  // `count` of a sequence's tokens from `position` on.
  static Segment of(std::span<const int32_t> sequence, int position, int count, int slot,
                    std::span<const int32_t> pages, std::span<const SnapshotOrder> snapshots = {}) {
    return {sequence.subspan(position, count), position, slot, pages, snapshots, sequence.first(position)};
  }
};

}  // namespace tandem
