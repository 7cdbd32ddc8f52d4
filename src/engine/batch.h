#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/operations.h"

namespace tandem {

// The new tokens of one sequence.
struct Segment {
  std::span<const int32_t> tokens;
  int position = 0;  // of the first
  int slot = 0;
  std::span<const int32_t> pages;  // all of the sequence's, from its start
};

// A row of the batch whose logits are wanted.
struct Draw {
  int row = 0;
  SampleSpec spec;  // without its edits
  std::vector<LogitEdit> edits;
};

// One step: prefill, decode or any mix. Rows are counted through the segments, and draws are in order of row.
struct Batch {
  std::vector<Segment> segments;
  std::vector<Draw> draws;
};

}  // namespace tandem
