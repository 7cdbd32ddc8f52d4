#pragma once

#include "backend/backend.h"
#include "backend/cpu/context.h"

namespace tandem::cpu {

// Measures how fast all workers together read RAM.
class RamProbe {
 public:
  explicit RamProbe(const Context& context);

  // Bytes per second, by the best of several patterns of streams and prefetching.
  [[nodiscard]] double read_rate() const;

 private:
  Context context_;
  int pieces_;
  Buffer memory_;
};

// The matrix rate is the peak of the instruction that `format` uses.
Ceilings measure_ceilings(const Context& context, Format format);

}  // namespace tandem::cpu
