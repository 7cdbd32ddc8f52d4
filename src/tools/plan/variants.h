#pragma once

// Compares the GGUF models of one repository on one machine.

#include <span>
#include <string>

#include "tools/plan/forecast.h"

namespace tandem {

struct VariantPlan {
  std::string model;  // org/repo:NAME
  uint64_t bytes = 0;
  double bits_per_weight = 0;
  std::optional<std::string> problem;  // why it cannot be served at all
  Forecast forecast;
};

// They come smallest first, and at least one has no problem. The best is the largest that fits with an agent's
// context, but beyond 4 bits a weight it must also decode briskly, and beyond 9 it gains nothing. If none fits so, it
// is the smallest.
size_t best_variant(std::span<const VariantPlan> variants);

}  // namespace tandem
