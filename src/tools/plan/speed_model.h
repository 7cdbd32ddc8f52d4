#pragma once

// The speed to expect of one request. docs/planning.md gives the model, and how well it has held.

#include "engine/startup/floor.h"
#include "tools/plan/machine_figures.h"

namespace tandem {

struct DecodeSpeed {
  double tokens_per_second = 0;
  double hit_share = 0;  // of expert bytes, on a GPU
  // These three add up to the time of one token.
  double device_seconds = 0;
  double missed_seconds = 0;  // for the experts in RAM
  double disk_seconds = 0;
};

class SpeedModel {
 public:
  // It keeps references to the model and the machine.
  SpeedModel(const DeclaredModel& model, const MachineFigures& machine, const MemoryPlan& plan, int threads);

  // Without `locality` the picks are independent, as in `tandem bench`, and the cache gains nothing over a fixed set.
  [[nodiscard]] DecodeSpeed decode(bool locality, int context) const;
  [[nodiscard]] double prefill_seconds(int tokens, int step_tokens) const;

 private:
  // The bytes and operations that one token costs in a set of matrices, and the CPU's time for each of the two.
  struct Load {
    double bytes = 0;
    double operations = 0;
    double read_seconds = 0;
    double operation_seconds = 0;
  };

  [[nodiscard]] const cpu::ProductRates& worker_rates(Format format) const;
  void add(Load& load, const Matrix& matrix, int times) const;
  // The distinct experts that a step of this many tokens picks, as a multiple of one token's picks.
  [[nodiscard]] double expert_spread(int tokens) const;
  [[nodiscard]] double gpu_seconds(const GpuFigures& gpu, double bytes) const;
  // As if RAM held the experts that are on disk.
  [[nodiscard]] double step_seconds(int position, int tokens) const;
  [[nodiscard]] double attention_seconds(int position, int tokens) const;

  const DeclaredModel& model_;
  const MachineFigures& machine_;
  double ranks_;
  int threads_;
  Load dense_;
  Load lm_head_;  // the output head, which only a prompt's last token needs
  Load experts_;
  // As shares of all experts.
  double gpu_only_share_ = 0;
  double cached_share_ = 0;
  double spare_share_ = 0;  // that are cached too, but not during long steps
  double disk_share_ = 0;
};

}  // namespace tandem
