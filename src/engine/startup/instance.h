#pragma once

#include <deque>
#include <memory>

#include "base/watchdog.h"
#include "engine/engine.h"
#include "engine/memory_report.h"
#include "engine/startup/rank.h"

namespace tandem {

// Since the start, over all ranks.
struct ExpertTotals {
  ExpertTraffic traffic;  // its seconds are the mean of ranks that work at once
  double cpu_bytes = 0;
  double admissions = 0;  // of a rank's part of an expert
  double admitted_bytes = 0;
  double cached_bytes = 0;  // now
};

// Logs the reason and ends the process, whose other threads may be stuck.
[[noreturn]] void exit_on_fault(const std::string& reason);

// Gives each rank's Popularity in turn, as an earlier run left it, or nothing.
using Recollection = std::function<std::vector<float>(const DeclaredModel&)>;

// A model that is loaded and ready for batches, with the hardware that it runs on.
class Instance {
 public:
  // Reads headers, plans memory and launches the GPUs' kernels once. Only then does it read weights. `on_stall` hears
  // of a step that outlasts the watchdog, at start-up too.
  Instance(const EngineOptions& options, ModelSources sources, FatalHandler on_stall = exit_on_fault,
           const ForcedRouting& routing = {}, const Recollection& recollect = {});

  // These are for one thread at a time, which does rank 0's and its worker 0's work.
  void pin_caller() { hardware_.pin_caller(); }
  std::span<const Sample> run(const Batch& batch);
  // Whether that step stopped between two layers, and so has no samples yet.
  bool paused() { return ranks_.front().runner().paused(); }
  // The samples of a batch that lacked masks when it ran.
  std::span<const Sample> draw(const Batch& batch);
  // One of that batch's samples again, after its mask has changed.
  const Sample& redraw(const Batch& batch, int draw);
  // The latest step's time, without that of recording its graph.
  [[nodiscard]] double latest_step_seconds() const { return latest_step_seconds_; }
  // On every rank's own thread, at once.
  void on_ranks(const std::function<void(Rank& rank, int index)>& job);
  ExpertTotals expert_totals();

  [[nodiscard]] const ModelInfo& info() const { return info_; }
  // Its bytes are those of all ranks together.
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  [[nodiscard]] const std::vector<MemoryItem>& memory() const { return memory_; }
  // Bytes a second, if any expert is on disk.
  [[nodiscard]] std::optional<double> disk_rate() const { return disk_rate_; }
  [[nodiscard]] const DeclaredModel& model() const { return model_; }
  Hardware& hardware() { return hardware_; }
  std::deque<Rank>& ranks() { return ranks_; }
  // From any thread.
  [[nodiscard]] double seconds_in_step() const { return watchdog_.seconds(); }

 private:
  void allocate(const EngineOptions& options, const Recollection& recollect);
  void log_plans(const EngineOptions& options, std::span<const MemoryNeeds> needs, std::span<const MemoryPlan> plans);
  void allocate_prefix_stores();
  Buffer hold_spare_pinned_ram();
  void launch_every_kernel();
  void place_experts_on_nodes();
  void load_weights();
  void pin_experts();
  [[nodiscard]] std::string describe_stall(double limit) const;

  Hardware hardware_;
  ModelSources sources_;
  DeclaredModel model_;
  std::deque<Rank> ranks_;
  int leader_ = 0;  // the rank with the most experts off its GPU, whose timings steer the split of misses for all
  double latest_step_seconds_ = 0;
  ModelInfo info_;
  MemoryPlan plan_;
  std::optional<double> disk_rate_;
  std::vector<MemoryItem> memory_;
  Watchdog watchdog_;
};

}  // namespace tandem
