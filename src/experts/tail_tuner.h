#pragma once

#include <vector>

namespace tandem {

// Finds the TailSplit level at which live decode steps are fastest. The CPU and PCIe draw on the same RAM, so timing
// each alone would mislead. Instead it alternates the current level with a neighbour for some steps, and moves if the
// neighbour is faster. After losing trials it rests for ever longer. There is one for each batch size.
class TailTuner {
 public:
  // Levels run from 0 to `highest`.
  TailTuner(int level, int highest);

  // For the next step.
  [[nodiscard]] int level() const { return challenging() ? level_ + direction_ : level_; }
  void record(double seconds, double missed_bytes);

 private:
  struct Observation {
    double seconds;
    double missed_bytes;
  };

  [[nodiscard]] bool challenging() const { return resting_ == 0 && highest_ > 0 && trial_step_ % 2 == 0; }
  [[nodiscard]] bool challenger_won() const;
  void start_trial();

  int level_;
  int highest_;
  int direction_ = 1;
  int losses_ = 0;   // in a row
  int resting_ = 0;  // steps until the next trial
  int trial_step_ = 0;
  std::vector<Observation> of_arm_[2];  // the challenger's, then the current level's
};

}  // namespace tandem
