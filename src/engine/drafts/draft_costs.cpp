#include "engine/drafts/draft_costs.h"

#include <bit>
#include <utility>

namespace tandem {
namespace {

// These stand until there are a few timings.
constexpr double kFirstRoundCost = 0.4;
constexpr double kFirstHeadPassCost = 0.1;
constexpr size_t kLeastTimings = 5;

unsigned size_class(int streams) { return std::bit_ceil(static_cast<unsigned>(streams)); }

}  // namespace

const DraftCosts::Shares& DraftCosts::shares_of(int streams) const {
  static const Shares none;
  const auto found = shares_.find(size_class(streams));
  return found != shares_.end() ? found->second : none;
}

// With seconds = plain * (1 + cost * drafts) for both steps.
void DraftCosts::record_step(int streams, int drafts, double seconds) {
  Step more{streams, drafts, seconds};
  Step fewer = std::exchange(last_, more);
  if (fewer.streams != streams || 4 * std::abs(fewer.drafts - drafts) < streams) return;
  if (fewer.drafts > more.drafts) std::swap(fewer, more);
  const double divisor = fewer.seconds * more.drafts - more.seconds * fewer.drafts;
  constexpr double kMost = 2;
  const double cost = divisor > 0 ? streams * (more.seconds - fewer.seconds) / divisor : kMost;
  shares_[size_class(streams)].whole_round.add(std::clamp(cost, 0.0, kMost));
}

void DraftCosts::record_head_pass(double seconds) {
  if (last_.streams == 0) return;
  shares_[size_class(last_.streams)].head_pass.add(seconds * (1 + row(last_.streams) * last_.drafts) / last_.seconds);
}

double DraftCosts::row(int streams) const {
  constexpr double kLeast = 0.02;
  const RecentMedian& timings = shares_of(streams).whole_round;
  return (timings.size() < kLeastTimings ? kFirstRoundCost : std::max(timings.value(), kLeast)) / streams;
}

double DraftCosts::head_pass(int streams) const {
  const RecentMedian& timings = shares_of(streams).head_pass;
  return timings.size() < kLeastTimings ? kFirstHeadPassCost : timings.value();
}

bool DraftCosts::knows_row(int streams) const { return shares_of(streams).whole_round.size() == RecentMedian::kCount; }

}  // namespace tandem
