#pragma once

#include <memory>

#include "backend/cpu/kernels.h"
#include "engine/generator.h"
#include "engine/runner.h"

namespace tandem {

// A model that is loaded and ready for batches, with the hardware that it runs on.
class Instance {
 public:
  // Reads headers, plans memory and launches the GPU's kernels once. Only then does it read weights.
  explicit Instance(const EngineOptions& options, ForcedRouting routing = {});

  // From one thread at a time, which does worker 0's share.
  std::span<const Sample> run(const Batch& batch);

  [[nodiscard]] const ModelInfo& info() const { return info_; }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  [[nodiscard]] const StepLimits& limits() const { return limits_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const ModelParts& parts() const { return *parts_; }
  ExpertDispatch& dispatch() { return *dispatch_; }
  [[nodiscard]] const cpu::Kernels& cpu_kernels() const { return kernels_; }
  ThreadPool& pool() { return pool_; }
  Backend& cpu() { return *cpu_; }
  // Null without one.
  Backend* gpu() { return gpu_.get(); }

 private:
  Backend& device() { return gpu_ ? *gpu_ : *cpu_; }
  void declare_model(const EngineOptions& options, const Config& config, ForcedRouting routing);
  void make_plan(const EngineOptions& options, int max_positions);
  void allocate(const EngineOptions& options);
  void launch_every_kernel();
  void load_weights();

  const cpu::Kernels& kernels_;
  ThreadPool pool_;
  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<Backend> gpu_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<Checkpoint> expert_checkpoint_;  // only if it is another
  std::unique_ptr<ModelParts> parts_;
  std::unique_ptr<Model> model_;
  ModelInfo info_;
  StepLimits limits_;
  MemoryPlan plan_;
  std::unique_ptr<ExpertDispatch> dispatch_;
  std::unique_ptr<Runner> runner_;
};

}  // namespace tandem
