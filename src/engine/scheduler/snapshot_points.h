#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tandem {

// Where a sequence saves recurrent state, which is too large to save every kSnapshotTokens. Positions are multiples of
// that.
class SnapshotPoints {
 public:
  SnapshotPoints() = default;
  // `tokens` are the prompt and, after a pre-emption, what was generated. The prefix cache has seen the first `known`
  // before. Turns are told by the tokens that end them.
  SnapshotPoints(std::span<const int32_t> tokens, int prompt_tokens, int known, std::span<const int32_t> stop_tokens);

  // Whether a later request is likely to share just this much: a retry, an edit of the last turn, another conversation
  // with the same system prompt, or one more of those that have branched off here.
  [[nodiscard]] bool is_branch(int position) const;
  // Also all through what is generated, as the next turn may write any of that differently, and now and then before.
  [[nodiscard]] bool is_wanted(int position) const;

 private:
  std::vector<int> branches_;
  int generated_from_ = 0;
};

}  // namespace tandem
