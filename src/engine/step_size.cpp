#include "engine/step_size.h"

#include <algorithm>
#include <bit>

#include "base/error.h"

namespace tandem {
namespace {

constexpr int kMostTokens = 16384;
constexpr int kMostAtFirst = 8192;
constexpr size_t kLeastTokens = 512;
constexpr size_t kGpuBytesPerToken = size_t{6} << 20;  // keeps any model's activations near a tenth of the GPU
constexpr size_t kRoomPerActivations = 5;              // of what the dense weights leave

std::optional<MemoryPlan> try_plan(const EngineOptions& options, std::span<const MemoryNeeds> needs,
                                   std::span<const MemoryOnHand> on_hand) {
  try {
    return total_of(plan_ranks(options, needs, on_hand));
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Pages get the room that is too small for one more expert, so the context may differ by that much.
bool keeps_context(const MemoryPlan& before, const MemoryPlan& after, const MemoryNeeds& needs) {
  const size_t spare = needs.page + (needs.experts.empty() ? 0 : std::ranges::max(needs.experts));
  return after.context_length >= std::min(before.context_length, before.usual_pages * kPageTokens) ||
         (before.pages - after.pages) * needs.page <= spare;
}

}  // namespace

// It starts from a size that suits any model, and doubles that while only the expert cache and spare pages pay.
int choose_step_tokens(const EngineOptions& options, const NeedsOfSteps& needs, std::span<const MemoryOnHand> on_hand) {
  const size_t gpu_free = std::ranges::min(on_hand, {}, &MemoryOnHand::gpu_free).gpu_free.value_or(0);
  const int most = options.step_tokens > 0 ? std::min(*options.step_tokens, kMostTokens) : kMostTokens;
  const size_t modest = std::bit_floor(std::max(gpu_free / kGpuBytesPerToken, kLeastTokens));
  int tokens = static_cast<int>(std::min<size_t>(options.step_tokens ? most : modest, kMostAtFirst));
  if (gpu_free == 0) return tokens;

  const std::optional<MemoryPlan> first = try_plan(options, needs(tokens), on_hand);
  if (!first || (!first->has_experts_off_gpu() && !options.step_tokens)) return tokens;
  while (tokens < most && (tokens < first->context_length || options.step_tokens)) {
    const int more = std::min(2 * tokens, most);
    const std::vector<MemoryNeeds> larger = needs(more);
    const std::optional<MemoryPlan> plan = try_plan(options, larger, on_hand);
    const bool harmless = plan && plan->experts_turned_away == first->experts_turned_away &&
                          (plan->disk_experts > 0) == (first->disk_experts > 0) &&
                          keeps_context(*first, *plan, larger[0]);
    const bool in_proportion = larger[0].dense_weights + kRoomPerActivations * larger[0].activations <= gpu_free;
    if (!harmless || (!in_proportion && !options.step_tokens)) break;
    tokens = more;
  }
  return tokens;
}

}  // namespace tandem
