#pragma once

#include <algorithm>

#include "base/workers.h"

namespace tandem::cpu {

// Says which group of workers a slice of an expert belongs to. The store puts the slice in that group's NUMA node, and
// the expert kernels give that group its tasks.
//
// An expert can be cut only at multiples of 128 or 256 columns, so with many nodes its slices are uneven, or fewer than
// the nodes. Where the groups are about equally large, each expert therefore starts one group further on than the last,
// which gives every node the same share. Otherwise slice i stays with group i, and is cut to suit that group's size.
class SliceHomes {
 public:
  explicit SliceHomes(const Workers& workers) : count_(std::max<int>(1, workers.size())) {
    if (workers.empty()) return;
    const auto [least, most] = std::ranges::minmax(workers, {}, [](const auto& one) { return one.processors.size(); });
    rotates_ = 4 * least.processors.size() >= 3 * most.processors.size();
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] bool rotates() const { return rotates_; }
  [[nodiscard]] int of(int expert, int slice) const { return (slice + (rotates_ ? expert : 0)) % count_; }

 private:
  int count_;
  bool rotates_ = true;
};

}  // namespace tandem::cpu
