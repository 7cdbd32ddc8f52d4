#pragma once

#include <span>
#include <vector>

#include "engine/batch.h"
#include "engine/plan.h"
#include "engine/prefix_store.h"
#include "models/model.h"

namespace tandem {

// Runs batches through a model.
class Runner {
 public:
  Runner(Backend& backend, ExpertDispatch& experts, const Model& model, const AttentionState& state,
         const StepLimits& limits, const MemoryPlan& plan);

  // A sample for each draw, valid until the next call.
  std::span<const Sample> run(const Batch& batch);

  // What it takes of the back end's memory, at most.
  static size_t device_bytes(const StepLimits& limits);

 private:
  Step stage_tokens(const Batch& batch);
  void stage_pages(const Segment& segment);
  void stage_draws(const Batch& batch);
  void issue(const Pass& pass, int draws);

  Backend& backend_;
  ExpertDispatch& experts_;
  const Model& model_;
  StepLimits limits_;
  int context_length_;
  int pages_per_slot_;
  PrefixStore prefixes_;

  // The host writes these, and the step reads or copies them. Their addresses are fixed, so a step can be replayed.
  Array<StepToken> staged_tokens_;
  Array<int32_t> staged_page_table_;
  Array<int32_t> staged_draw_rows_;
  Array<SampleSpec> specs_;
  Array<Sample> samples_;
  Array<LogitEdit> edits_;  // reached through the specs, so it may move
  size_t edit_capacity_ = 0;

  Array<StepToken> tokens_;
  Array<int32_t> page_table_;
  Array<int32_t> draw_rows_;
  Array<float> drawn_states_;
  Array<float> logits_;
};

}  // namespace tandem
