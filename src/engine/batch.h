#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/ops/sampling.h"
#include "kv_cache/segment.h"
#include "models/draft_head.h"

namespace tandem {

inline constexpr int kSampledRows = 64;  // whose logits exist at once
// The most tokens in a step that runs while another is paused.
inline constexpr int kSharedStepTokens = 1024;

// A row of the batch whose logits are wanted.
struct Draw {
  int row = 0;
  SampleSpec spec;  // without its edits and mask
  std::vector<LogitEdit> edits;
  std::span<const uint32_t> allowed;  // empty for all tokens
};

// One step: prefill, decode or any mix. Rows are counted through the segments, and draws are in order of row.
struct Batch {
  std::vector<Segment> segments;
  std::vector<Draw> draws;
  std::vector<StateMove> moves;  // made in order, before the step
  // If so, the step only keeps its logits, to be drawn from later. It then has at most kSampledRows draws.
  bool lacks_masks = false;
  // These two are optional. Once the first holds, the step may stop anywhere, and its samples and state mean nothing.
  // Once the second does, it pauses between two layers. One step can be paused at a time.
  std::function<bool()> unwanted;
  std::function<bool()> should_pause;
  bool resumes = false;            // it is the paused step, and goes on from there
  bool long_step_follows = false;  // one is paused, or a prompt has more of them to come
  PassKind kind = PassKind::kModel;
  std::vector<int32_t> source_rows;  // for each row of a draft head's pass

  // Whether each segment is a single token, with any drafts.
  [[nodiscard]] bool has_only_streams() const {
    return std::ranges::all_of(segments,
                               [](const Segment& each) { return std::ssize(each.tokens) <= each.tentative + 1; });
  }
};

}  // namespace tandem
