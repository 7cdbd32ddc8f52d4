#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "engine/memory_plan.h"
#include "engine/scheduler/sequence.h"
#include "engine/scheduler/step_pace.h"

namespace tandem {

// What became of one sequence's rows in a step.
struct SteppedRows {
  Sequence* sequence;
  int first_row;
  int position;
  int rows;
  int drafts;  // of those
  int kept;
};

// What complete() needs of the model once a step has run.
struct AfterStep {
  Redraw redraw;
  // Called before the prefix cache gets what the step has computed. It may give the sequences their next drafts.
  std::function<void(std::span<const SteppedRows>)> follow;
};

// Decides what each step holds. It is plain bookkeeping.
//
// Long prompts take *long steps*, as large as the plan allows, as each step reads all experts. Streams and short
// prompts take *shared steps*. When both kinds have work, a long step pauses between two layers after a time slice,
// and the shared steps then get their part of the time.
//
// When pages run out, the newest running sequence gives its own up, and resumes later from what the cache has kept.
class Scheduler {
 public:
  // The plan's pages must hold any one request.
  Scheduler(const MemoryPlan& plan, int step_tokens);

  // Hears of each sequence that has run and is over, unless its state is in doubt.
  void set_on_end(std::function<void(const Sequence&)> on_end) { on_end_ = std::move(on_end); }

  void add(Request request, EventSink sink, CancelFlag cancel);
  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }

  // Has no segments only if all that is left waits for constraints. It is valid until complete() or pause(). A long
  // step comes with `unwanted`, and the caller decides when it pauses.
  Batch next_batch();
  // Whether a request that is not in the long step could use a pause.
  [[nodiscard]] bool others_wait() const;
  // In place of complete(), for a long step that has stopped between two layers. A later batch resumes it.
  void pause(Batch batch, double seconds);
  // For a batch that lacks masks, once its step has run. A sequence whose mask is too late will take that step again.
  void add_masks(Batch& batch);
  void complete(std::span<const Sample> samples, double seconds, const AfterStep& after = {});

  void fail_all(const std::string& reason);
  void flush_cache();

  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] const PrefixCache& cache() const { return cache_; }
  // Between steps, others may use the cache too. The next batch makes whatever moves they leave pending.
  PrefixCache& cache() { return cache_; }
  std::vector<StateMove>& pending_moves() { return postponed_moves_; }

 private:
  void release(Sequence& sequence);
  void preempt(std::unique_ptr<Sequence> sequence);
  void drop_finished();
  void await_constraints();
  void grow_running(Batch& batch);
  void admit_waiting(Batch& batch);
  [[nodiscard]] bool is_being_computed(const std::string& salt, std::span<const int32_t> prefix) const;
  bool share_out_tokens();
  void fit_drafts();
  Batch resume(std::vector<StateMove> moves);
  void order_snapshots(Sequence& sequence);
  void publish(Sequence& sequence);

  std::function<void(const Sequence&)> on_end_;
  int step_tokens_;
  bool saves_sparsely_;  // only at a sequence's SnapshotPoints
  StepPace pace_;        // of shared steps
  bool in_long_step_ = false;
  double long_step_seconds_ = 0;  // of its slices so far
  double shared_seconds_ = 0;     // that shared steps may take before the next slice
  std::optional<Batch> paused_;
  PrefixCache cache_;
  std::vector<int> free_slots_;
  std::vector<StateMove> postponed_moves_;  // of batches that had no segments
  // Sorted by turn. When a client sends many prompts in one request, the n-th gets a turn n later than the current one,
  // so other clients' requests are admitted in between.
  std::multimap<int64_t, std::unique_ptr<Sequence>> waiting_;
  int64_t turn_ = 0;
  std::vector<std::unique_ptr<Sequence>> running_;  // oldest first
};

}  // namespace tandem
