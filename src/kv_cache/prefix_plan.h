#pragma once

// How much RAM the prefix cache has.

#include <cstddef>

namespace tandem {

inline constexpr int kSnapshotTokens = 256;  // from one to the next

struct PrefixPlan {
  bool enabled = false;
  int ram_pages = 0;
  int snapshots = 0;  // 0 only if the model needs none, or nothing is reused
  size_t bytes = 0;
};

}  // namespace tandem
