#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"

namespace tandem {

struct Range {
  int first = 0;
  int count = 0;

  [[nodiscard]] int end() const { return first + count; }
  [[nodiscard]] bool empty() const { return count == 0; }
  [[nodiscard]] Range times(int factor) const { return {first * factor, count * factor}; }
  bool operator==(const Range&) const = default;
};

// Part `index` of `count`, such as one rank's part of the heads.
struct Shard {
  int index = 0;
  int count = 1;

  // Its part of `total` things that can be cut only at multiples of `unit`. Parts differ by a unit at most. With fewer
  // units than parts some are empty, but never the first.
  [[nodiscard]] Range of(int total, int unit = 1) const {
    const auto start = [&](int part) {
      const auto units = ceil_div<int64_t>(int64_t{ceil_div(total, unit)} * part, count);
      return static_cast<int>(std::min<int64_t>(units * unit, total));
    };
    return {start(index), start(index + 1) - start(index)};
  }
};

}  // namespace tandem
