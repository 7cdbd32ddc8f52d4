#pragma once

#include <random>

#include "engine/drafts/draft_costs.h"
#include "engine/drafts/head_passes.h"

namespace tandem {

// After each step, guesses the streams' next tokens for the next step to check: by lookup, or with the model's draft
// head. It drafts as deeply as live timings and each sequence's record say will pay, down to not at all.
class Drafter {
 public:
  // The instance must outlive it.
  Drafter(Instance& instance, const EngineOptions& options);

  // For Scheduler::complete(), once `batch` has run.
  AfterStep after(Batch& batch);
  [[nodiscard]] const DraftTotals& totals() const { return totals_; }

 private:
  // A sequence that the head is drafting for.
  struct Chain {
    Sequence* sequence;
    int room;
    double chance = 1;  // of its drafts so far
  };

  void follow(std::span<const SteppedRows> stepped, bool only_streams);
  void count(std::span<const SteppedRows> stepped, bool only_streams);
  [[nodiscard]] double pretence(int streams) const;
  [[nodiscard]] bool head_pays(const Sequence& sequence, int room, RoundBudget budget, double pass_cost) const;
  void judge_guesses(Sequence& sequence);
  [[nodiscard]] double chance_of(const Sequence& sequence, GuessKind kind) const;
  void draft_by_lookup(Sequence& sequence, int room, RoundBudget& budget) const;
  void run_head(std::span<const SteppedRows> stepped, std::vector<Chain> chains, RoundBudget& budget, double pass_cost);
  bool extend(Chain& chain, const Sample& sample, RoundBudget& budget, double drafting);
  int32_t replayed_draft(Sequence& sequence);

  Instance& instance_;
  std::optional<HeadPasses> head_;
  int most_drafts_;
  bool always_;
  DraftCosts costs_;
  Odds odds_{200};  // of all sequences, which a new one starts from
  DraftTotals totals_;
  int64_t rounds_ = 0;
  std::mt19937 replay_random_{1};
};

}  // namespace tandem
