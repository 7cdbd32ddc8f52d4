#pragma once

#include <memory>

#include "backend/cpu/kernels.h"
#include "engine/runner.h"

namespace tandem {

// One part of a split model, with everything that runs it: workers, a device, and its share of the width of every
// expert. Ranks have nothing in common but their sums. A model that is not split has one.
class Rank {
 public:
  // Declares its share of the model, and allocates nothing.
  Rank(Workers workers, const cpu::Kernels& kernels, const Config& config, std::unique_ptr<ModelParts> parts);

  // ---- Start-up, in this order

  void use_gpu(std::unique_ptr<Backend> gpu) { gpu_ = std::move(gpu); }
  MemoryNeeds work_out_needs(int step_tokens, int context_length, int max_positions);
  void allocate(const EngineOptions& options, const MemoryPlan& plan, Collectives* collectives);
  std::vector<LoadJob> load_jobs();

  [[nodiscard]] const StepLimits& limits() const { return limits_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const ModelParts& parts() const { return *parts_; }
  ThreadPool& pool() { return pool_; }
  Backend& cpu() { return *cpu_; }
  // Null without one.
  Backend* gpu() { return gpu_.get(); }
  Backend& device() { return gpu_ ? *gpu_ : *cpu_; }
  ExpertDispatch& dispatch() { return *dispatch_; }
  Runner& runner() { return *runner_; }

 private:
  ThreadPool pool_;
  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<Backend> gpu_;
  std::unique_ptr<ModelParts> parts_;
  std::unique_ptr<Model> model_;
  StepLimits limits_;
  std::unique_ptr<ExpertDispatch> dispatch_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace tandem
