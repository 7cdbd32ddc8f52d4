#include "engine/runner/step_shape.h"

#include <algorithm>

namespace tandem {
namespace {

// Decoding kernels read a prompt's keys again for each of its rows. Beyond this many, that costs more than a graph
// saves.
constexpr int64_t kMostRereadKeys = 1 << 16;
constexpr int kMostCommonRows = 32;

}  // namespace

StepShape::StepShape(const Batch& batch) : draws(static_cast<int>(batch.draws.size())), kind(batch.kind) {
  int64_t reread_keys = 0;
  bool snapshots_midway = false;
  for (const Segment& segment : batch.segments) {
    const int rows = static_cast<int>(segment.tokens.size());
    const int end = segment.position + rows;
    // So few rows are taken to continue a reply, as a token with its drafts does.
    for (int row = experts.tokens; rows <= kMostTentativeRows && row < std::min(experts.tokens + rows, kShortStepRows);
         ++row) {
      experts.decoding.set(row);
      experts.drafts[row] = segment.tentative > 0 && row > experts.tokens;
    }
    experts.tokens += rows;
    if (rows > kMostTentativeRows) reread_keys += int64_t{rows} * end;
    snapshots_midway |= std::ranges::any_of(segment.snapshots, [&](const auto& order) { return order.tokens != end; });
  }
  if (experts.tokens > kShortStepRows) experts.decoding.reset();
  const bool routes = kind == PassKind::kBlock || (kind != PassKind::kMarkov && draws > 0);
  if (kind != PassKind::kModel) experts.pass = routes ? ExpertStep::kDraftHead : ExpertStep::kNoExperts;
  repeatable = experts.splits() && reread_keys <= kMostRereadKeys && !snapshots_midway;
}

bool StepShape::is_common() const { return draws == experts.tokens && draws <= kMostCommonRows; }

}  // namespace tandem
