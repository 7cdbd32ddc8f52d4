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
  // Bytes of the experts that a step of this many tokens needs.
  [[nodiscard]] double expert_bytes(int tokens) const;
  [[nodiscard]] double expert_operations() const;
  [[nodiscard]] double gpu_seconds(const GpuFigures& gpu, double bytes) const;
  [[nodiscard]] double step_seconds(int tokens) const;

  const DeclaredModel& model_;
  const MachineFigures& machine_;
  Floor floor_;
  double ranks_;
  double cpu_read_;
  double cpu_operations_;
  // Of all experts.
  double gpu_only_share_ = 0;
  double cached_share_ = 0;
};

// Calls visit(store, layer) for each rank's part of each layer of experts.
void for_each_expert_layer(const DeclaredModel& model, const std::function<void(const ExpertStore&, int)>& visit);

}  // namespace tandem
