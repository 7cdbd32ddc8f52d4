#include "engine/scheduler/snapshot_points.h"

#include <algorithm>
#include <utility>

#include "kv_cache/prefix_plan.h"

namespace tandem {
namespace {

// The next turn's prompt may lack this prompt's last tokens, such as an opening <think>.
constexpr int kGenerationPromptTokens = 32;
constexpr int kMostTokensBetweenSnapshots = 8192;

}  // namespace

SnapshotPoints::SnapshotPoints(std::span<const int32_t> tokens, int prompt_tokens, int known,
                               std::span<const int32_t> stop_tokens)
    : branches_{known, prompt_tokens - 1, prompt_tokens - kGenerationPromptTokens},
      generated_from_(static_cast<int>(tokens.size()) - kSnapshotTokens) {
  std::vector<int32_t> stops(stop_tokens.begin(), stop_tokens.end());
  std::ranges::sort(stops);
  // Some formats end the user's turn with such a token too, so the last turn starts at either of the last two.
  int first_end = 0;
  int last_ends[2] = {};
  for (int position = 0; position < prompt_tokens; ++position) {
    if (!std::ranges::binary_search(stops, tokens[position])) continue;
    last_ends[0] = std::exchange(last_ends[1], position + 1);
    if (first_end == 0) first_end = position + 1;
  }
  branches_.insert(branches_.end(), {first_end, last_ends[0], last_ends[1]});
  for (int& position : branches_) position -= position % kSnapshotTokens;
}

bool SnapshotPoints::is_branch(int position) const { return std::ranges::count(branches_, position) > 0; }

bool SnapshotPoints::is_wanted(int position) const {
  return position >= generated_from_ || position % kMostTokensBetweenSnapshots == 0 || is_branch(position);
}

}  // namespace tandem
