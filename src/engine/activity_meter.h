#pragma once

#include "engine/activity.h"
#include "engine/startup/floor.h"
#include "engine/startup/instance.h"

namespace tandem {

// Sums the time and the bytes of an instance's steps, for the metrics and the status page. Only the thread that runs
// the steps may use it.
class ActivityMeter {
 public:
  explicit ActivityMeter(Instance& instance) : instance_(instance), floor_(instance.model()) {}

  // Call it right after each step. `seconds_before` is the host's time between it and the step before.
  void count_step(const Batch& batch, bool paused, double seconds, double seconds_before);
  // Drafts of that step that were rejected.
  void take_back(int rows) { decode_.work.tokens -= rows; }
  // Measures the machine's rates. That takes about a second, so call it only while no request runs.
  void measure_floor();

  [[nodiscard]] Activity read() const;

 private:
  struct Books {
    Work work;
    double cpu_expert_seconds = 0;
    double between_seconds = 0;
    double cpu_bytes = 0;
    double guesses = 0;
    double right_guesses = 0;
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
