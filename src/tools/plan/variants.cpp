#include "tools/plan/variants.h"

#include <algorithm>

namespace tandem {

size_t best_variant(std::span<const VariantPlan> variants) {
  constexpr double kSoundBits = 4;
  constexpr double kLosslessBits = 9;
  constexpr double kBriskTokensPerSecond = 20;
  size_t best = std::ranges::find_if(variants, [](const auto& each) { return !each.problem; }) - variants.begin();
  for (size_t index = best + 1; index < variants.size(); ++index) {
    const VariantPlan& variant = variants[index];
    if (variant.problem || !variant.forecast.suits_agents) continue;
    if (variant.forecast.plan.disk_expert_bytes > 0 && variants[best].forecast.suits_agents) continue;
    const bool is_worth_it =
        variant.bits_per_weight <= kLosslessBits && variant.forecast.decode.tokens_per_second >= kBriskTokensPerSecond;
    if (!variants[best].forecast.suits_agents || variants[best].bits_per_weight < kSoundBits || is_worth_it)
      best = index;
  }
  return best;
}

}  // namespace tandem
