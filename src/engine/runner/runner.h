#pragma once

#include <set>
#include <span>
#include <vector>

#include "base/joint_stop.h"
#include "engine/batch.h"
#include "engine/runner/gpu_pool.h"
#include "engine/runner/step_shape.h"
#include "kv_cache/prefix_store.h"
#include "models/model.h"

namespace tandem {

// Where the ranks stop a batch together.
struct Stops {
  Stops(const Batch& batch, int ranks);

  JointStop between_layers;
  JointStop between_draws;
};

// Runs batches through one rank's part of a model, like SGLang's ModelRunner. It owns the step's inputs (tokens, page
// table, sampling settings) and its logits. The model, its parts and the back end must outlive it.
class Runner {
 public:
  // `pass` is what all its steps have in common.
  Runner(const Pass& pass, const Model& model, ModelParts& parts, const StepLimits& limits, const MemoryPlan& plan);

  // The tap sees each block of every later step. Set one on every rank, so that all of them record new graphs together.
  void set_tap(BlockTap& tap) {
    pass_.tap = &tap;
    record_anew();
  }
  // Keeps the steps that were recorded so far from being replayed. Every rank must do so together.
  void record_anew();

  // Does the allocating and recording for a batch. Every rank must get the same choice.
  void prepare(const Batch& batch, SplitChoice choice);
  void run(const Batch& batch, Stops& stops);
  // Whether the latest run() stopped between two layers.
  [[nodiscard]] bool paused() const { return paused_; }
  // Samples again, on rank 0, for a batch whose grammar masks arrived only after its step.
  void draw(const Batch& batch);
  // The same for one of its draws.
  const Sample& redraw(const Batch& batch, int index);
  // On rank 0, a sample for each draw, valid until the next batch.
  [[nodiscard]] std::span<const Sample> samples(const Batch& batch) const {
    return {samples_.get(), batch.draws.size()};
  }

  [[nodiscard]] const StepLimits& limits() const { return limits_; }
  PrefixStore& prefixes() { return prefixes_; }
  GpuPool& gpu_pool() { return gpu_pool_; }

  // What it takes of the back end's memory, at most.
  static size_t device_bytes(const Workspace& workspace, const StepLimits& limits);

 private:
  Step stage_tokens(const Batch& batch);
  void stage_pages(const Segment& segment);
  void stage_draws(const Batch& batch, int first, int count);
  [[nodiscard]] Rows logits(int rows) const;
  void issue_start(bool resumes);
  void issue_draws(Rows states, int draws, JointStop* stop);
  void copy_in(void* destination, const void* staged, size_t bytes);
  void copy_carried(bool parks);
  void issue_whole_step(int draws);
  void issue_head_pass(int draws);
  void run_layers(const Batch& batch, Stops& stops);

  Pass pass_;
  int64_t generation_ = 0;  // of recordings; those of earlier ones are out of date
  std::set<int> seen_shapes_;
  // Of the current step.
  bool splits_ = false;
  PassKind kind_ = PassKind::kModel;
  int model_expert_layers_;
  std::optional<int64_t> recording_key_;
  Backend& backend_;
  const Model& model_;
  StepLimits limits_;
  int context_length_;
  int pages_per_slot_;
  PrefixStore prefixes_;
  GpuPool gpu_pool_;
  std::deque<NgramTable>& ngram_tables_;
  std::vector<StepSegment> segments_;

  // The host writes these, and the step reads or copies them. Their addresses are fixed, so a step can be replayed.
  Array<StepToken> staged_tokens_;
  Array<int32_t> staged_page_table_;
  Array<int32_t> staged_draw_rows_;
  Array<int32_t> staged_source_rows_;
  Array<SampleSpec> specs_;
  Array<Sample> samples_;
  Buffer edits_and_masks_;  // reached through the specs, so it may move
  size_t edits_and_masks_bytes_ = 0;

  Array<StepToken> tokens_;
  Array<int32_t> page_table_;
  Array<int32_t> draw_rows_;
  Array<int32_t> source_rows_;
  Array<float> drawn_states_;
  Array<float> logits_;

  bool paused_ = false;
  // Of the paused step: where it goes on, and the rows of its activations that other steps overwrite meanwhile.
  int next_layer_ = 0;
  int next_expert_layer_ = 0;
  std::vector<Rows> carried_;
  Buffer parked_;
};

}  // namespace tandem
