#pragma once

#include "engine/activity.h"
#include "engine/startup/floor.h"
#include "engine/startup/instance.h"

namespace tandem {

// Keeps the books of an instance's steps. It is for the thread that runs them.
class ActivityMeter {
 public:
  explicit ActivityMeter(Instance& instance) : instance_(instance), floor_(instance.model()) {}

  // Right after it has run.
  void count_step(const Batch& batch, double seconds, double seconds_before);
  // Takes about a second, so only while nothing runs.
  void measure_floor();

  [[nodiscard]] Activity read() const;

 private:
  struct Books {
    Work work;
    double cpu_expert_seconds = 0;
    double between_seconds = 0;
    double cpu_bytes = 0;
  };

  [[nodiscard]] StepTotals totals_of(const Books& books) const;

  Instance& instance_;
  Floor floor_;
  std::optional<MachineRates> rates_;
  ExpertTotals before_ = instance_.expert_totals();
  Books decode_;
  Books prefill_;
};

}  // namespace tandem
