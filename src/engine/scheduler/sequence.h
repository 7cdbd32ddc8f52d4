#pragma once

#include <deque>
#include <map>
#include <random>

#include "engine/batch.h"
#include "engine/drafts/draft_record.h"
#include "engine/generator.h"
#include "engine/scheduler/snapshot_points.h"
#include "kv_cache/prefix_cache.h"

namespace tandem {

inline constexpr double kConstraintPatienceSeconds = 0.002;

// Gives one of the step's draws a mask, and samples it again.
using Redraw = std::function<const Sample&(int draw, std::span<const uint32_t> allowed)>;

// A request on its way through the engine: which logits it wants of a step, and what it makes of the samples.
class Sequence {
 public:
  Sequence(Request request, EventSink sink, CancelFlag cancel);

  // The prompt, and what has been generated.
  [[nodiscard]] std::span<const int32_t> tokens() const { return request_.prompt; }
  [[nodiscard]] int length() const { return static_cast<int>(request_.prompt.size()); }
  [[nodiscard]] int prompt_tokens() const { return prompt_tokens_; }
  // The leading tokens whose logits it does not need. Only these may come from the prefix cache.
  [[nodiscard]] std::span<const int32_t> skippable_tokens() const;
  [[nodiscard]] int tokens_left() const { return length() - computed - in_step; }
  [[nodiscard]] bool is_over() const { return finished_ || *cancel_; }

  [[nodiscard]] bool awaits_constraint() const { return request_.constraint && !request_.constraint->ready(); }
  // Whether that ends before the deadline.
  [[nodiscard]] bool await_constraint(double deadline) const;
  // Whether it can take part in the next step. If its constraint has a problem, that ends it.
  bool check_constraint();
  // The token mask, once its constraint is ready. It is empty if every token is allowed.
  [[nodiscard]] std::span<const uint32_t> allowed() const;

  // `known` is as for SnapshotPoints.
  void start_at(int position, int known);
  // How many drafts may follow its last token. They stay within its page, and short of the next snapshot.
  [[nodiscard]] int room_for_drafts() const;
  // How to sample the token `ahead` places after the next. Its seed depends on its position alone, so drafts change
  // nothing that is said.
  [[nodiscard]] SampleSpec sampling(int ahead);
  [[nodiscard]] const Replay* replay() const { return request_.replay.get(); }

  // Appends its `in_step` tokens and its drafts, which become the rows from `first_row` on.
  void add_to_batch(int first_row, Batch& batch);
  [[nodiscard]] int draws_in_step() const {
    return scored_in_step_ + (generates_in_step() ? 1 + static_cast<int>(drafts.size()) : 0);
  }
  [[nodiscard]] int rows_in_step() const { return in_step + static_cast<int>(drafts.size()); }
  // Takes its samples of a step that took `seconds`, and tells the request. Rows after a wrong draft are taken back,
  // and so are all if it lacks its mask. `first_draw` is the index of its first sample in the step.
  void advance(std::span<const Sample> samples, int first_draw, double seconds, const Redraw& redraw);
  void fail(const std::string& reason, Finish finish = Finish::kFailed);

  // The scheduler reads and writes these fields.
  int slot = -1;
  PrefixCache::Lease lease;
  int computed = 0;                      // tokens whose attention state is stored
  int in_step = 0;                       // tokens that the current step computes
  bool paused = false;                   // its step stopped between layers, so it must keep its slot and join no other
  bool sits_out = false;                 // it missed the latest step, waiting for its constraint
  bool has_slow_masks = false;           // its masks take longer than a step, so it waits for them first
  bool lacks_mask = false;               // its mask for the current step has not arrived yet
  bool is_spoilt = false;                // its logits were not finite
  std::vector<SnapshotOrder> snapshots;  // those that the current step saves
  SnapshotPoints snapshot_points;
  std::vector<int32_t> drafts;  // guesses of the tokens after its last, for its next step to check
  DraftRecord draft_record;

 private:
  [[nodiscard]] int generated() const { return length() - prompt_tokens_; }
  [[nodiscard]] bool generates_in_step() const { return tokens_left() == 0 && request_.sampling.max_new_tokens > 0; }
  [[nodiscard]] std::vector<LogitEdit> logit_edits(int ahead) const;
  void emit(const Sample* sample);
  void count_prefill(double seconds);

  Request request_;
  EventSink sink_;
  CancelFlag cancel_;
  int prompt_tokens_;
  std::optional<int> cached_tokens_;
  double prefill_seconds_ = 0;
  double progress_logged_ = 0;  // prefill_seconds_ at the latest progress line
  std::mt19937_64 seeds_;
  std::deque<uint64_t> next_seeds_;   // they stay the same if a draw is thrown away
  std::vector<int32_t> with_drafts_;  // the current segment's tokens, if it has any
  int tentative_ = 0;                 // these two are as in Segment
  int unsettled_ = 0;
  int decode_steps_ = 0;
  std::map<int32_t, int> generated_counts_;
  int next_to_score_;
  std::vector<TokenScore> prompt_scores_;
  int scored_in_step_ = 0;
  bool finished_ = false;
};

}  // namespace tandem
