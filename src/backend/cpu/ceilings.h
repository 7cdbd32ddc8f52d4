#pragma once

#include "backend/backend.h"
#include "backend/cpu/context.h"

namespace tandem::cpu {

// Measures how fast all workers together read RAM. It owns a buffer far larger than the caches, which it fills
// beforehand, so that several ranks can then measure at the same moment.
class RamProbe {
 public:
  RamProbe(const Context& context, Probe probe);

  // Bytes per second, by the best of several patterns of runs and prefetching.
  [[nodiscard]] double read_rate() const;

 private:
  Context context_;
  int runs_;
  int pieces_;
  Buffer memory_;
};

// The matrix rate is the peak of the instruction that `format` uses.
Ceilings measure_ceilings(const Context& context, Format format, Probe probe);

// What the product kernels do where RAM is no limit.
struct ProductRates {
  double bytes = 0;       // of weights a second, for one token
  double operations = 0;  // a second, for many
};

// For weights like those of `shape`.
ProductRates measure_products(const Context& context, const Matrix& shape);

}  // namespace tandem::cpu
