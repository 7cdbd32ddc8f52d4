#pragma once

#include <memory>

#include "engine/runner/runner.h"
#include "engine/startup/declared_model.h"
#include "engine/startup/hardware.h"

namespace tandem {

// One part of a split model, with everything that runs it: workers, a device, and its range of the width of every
// expert. Ranks have nothing in common but their sums. A model that is not split has one.
class Rank {
 public:
  // Allocates what the plan says. The weights are zeros until the load jobs have run. `popularity` is by
  // the experts' numbers.
  Rank(Station& station, const RankModel& local, const StepLimits& limits, const MemoryPlan& plan,
       const EngineOptions& options, Collectives* collectives, std::span<const float> popularity = {});

  std::vector<LoadJob> load_jobs();

  [[nodiscard]] const Model& model() const { return *local_.model; }
  [[nodiscard]] const ModelParts& parts() const { return *local_.parts; }
  ThreadPool& pool() { return station_.pool; }
  Backend& cpu() { return *station_.cpu; }
  // Null without one.
  Backend* gpu() { return station_.gpu.get(); }
  Backend& device() { return station_.device(); }
  ExpertDispatch& dispatch() { return *dispatch_; }
  Runner& runner() { return *runner_; }

 private:
  Station& station_;
  const RankModel& local_;
  std::unique_ptr<ExpertDispatch> dispatch_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace tandem
