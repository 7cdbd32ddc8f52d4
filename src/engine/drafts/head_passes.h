#pragma once

#include "engine/scheduler/scheduler.h"
#include "engine/startup/instance.h"

namespace tandem {

// Runs a model's draft head for one round: keeps it abreast of the sequences, and has it guess token after token.
class HeadPasses {
 public:
  HeadPasses(Instance& instance, const DraftHead& head) : instance_(instance), head_(head), traits_(head.traits()) {}

  [[nodiscard]] bool drafts_in_blocks() const { return traits_.block > 0; }
  // The most tokens that it can guess for a sequence now, beside `others` that it also guesses for.
  [[nodiscard]] int depth_for(const Sequence& sequence, int others) const;

  // Follows every step. Gives a first guess for each of `chains`, which are among `stepped` and in that order.
  std::span<const Sample> start(std::span<const SteppedRows> stepped, std::span<Sequence* const> chains);
  // A further guess for each of `chains`, which are among the latest call's and have taken their guesses as drafts.
  std::span<const Sample> go_on(std::span<Sequence* const> chains);
  // Of the latest of those calls, and without the passes that only kept the head abreast.
  [[nodiscard]] double seconds() const { return seconds_; }

 private:
  void add_mtp_rows(Batch& batch, const SteppedRows& own);
  std::span<const Sample> draw(Batch& batch, std::span<Sequence* const> chains, std::span<const int> rows);

  Instance& instance_;
  const DraftHead& head_;
  DraftHead::Traits traits_;
  std::deque<std::vector<int32_t>> tokens_;  // of the current batch's segments
  std::map<const Sequence*, int> rows_;      // each chain's first in the block pass, or its last in MTP's latest
  double seconds_ = 0;
};

}  // namespace tandem
