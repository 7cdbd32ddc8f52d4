#pragma once

// The speed to expect of one request. docs/planning.md gives the model, and how well it has held.

#include "advice/machine_figures.h"
#include "engine/floor.h"

namespace tandem {

struct DecodeSpeed {
  double tokens_per_second = 0;
  double hit_share = 0;  // of expert bytes, on a GPU
  // They add up to a token's time.
  double device_seconds = 0;
  double missed_seconds = 0;  // for the experts in RAM
};

class SpeedModel {
 public:
  // It keeps references to the model and the machine.
  SpeedModel(const DeclaredModel& model, const MachineFigures& machine, const MemoryPlan& plan, int threads);

  // Without `locality` the picks are independent, as in `tandem bench`, and the cache gains nothing over a fixed set.
  [[nodiscard]] DecodeSpeed decode(bool locality) const;
  [[nodiscard]] double prefill_seconds(int tokens, int step_tokens) const;

 private:
  // What one token takes of some matrices, and how long the CPU would need for each.
  struct Load {
    double bytes = 0;
    double operations = 0;
    double read_seconds = 0;
    double operation_seconds = 0;
  };

  void add(Load& load, const Matrix& matrix, int times) const;
  // How many times one token's experts a step of this many tokens needs.
  [[nodiscard]] double expert_spread(int tokens) const;
  [[nodiscard]] double gpu_seconds(const GpuFigures& gpu, double bytes) const;
  [[nodiscard]] double step_seconds(int tokens) const;

  const DeclaredModel& model_;
  const MachineFigures& machine_;
  double ranks_;
  int threads_;
  Load dense_;
  Load head_;  // which a prompt passes through once
  Load experts_;
  // Of all experts.
  double gpu_only_share_ = 0;
  double cached_share_ = 0;
};

}  // namespace tandem
