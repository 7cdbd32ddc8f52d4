#pragma once

// How much RAM the prefix cache has.

#include <cstddef>

#include "backend/views.h"

namespace tandem {

inline constexpr int kSnapshotTokens = 256;  // a snapshot lies at a multiple of this

// The RAM is divided into spans, each of one snapshot and this many pages. A snapshot of recurrent state is as large
// as thousands of tokens' pages, so fewer of those are taken.
constexpr int pages_per_span(bool recurrent) { return (recurrent ? 2048 : kSnapshotTokens) / kPageTokens; }

struct PrefixPlan {
  bool enabled = false;
  int ram_pages = 0;
  int snapshots = 0;  // 0 only if the model needs none, or nothing is reused
  size_t bytes = 0;
  bool recurrent = false;
};

}  // namespace tandem
