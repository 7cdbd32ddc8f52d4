#pragma once

#include <vector>

namespace tandem {

// How a short step deals with its misses. Each choice has its own graph.
struct SplitChoice {
  static constexpr int kTopLevel = 8;
  static constexpr int kMostDepth = 4;
  static constexpr int kCount = (kTopLevel + 1) * (kMostDepth + 1);

  int level = 0;  // a tail is about level / kTopLevel of an expert's width
  // With 0 no picks are guessed. From 1 on the workers read the guessed misses into their caches, and the link fetches
  // the tails of the first depth - 1.
  int depth = 0;

  [[nodiscard]] int guessed_tails() const { return level > 0 && depth > 0 ? depth - 1 : 0; }
  [[nodiscard]] int index() const { return level * (kMostDepth + 1) + depth; }
  bool operator==(const SplitChoice&) const = default;
};

// Finds the SplitChoice at which live steps are fastest. The CPU and PCIe draw on the same RAM, so timing each alone
// would mislead. Instead it alternates the current choice with a neighbour for some steps, and moves if the neighbour
// is faster. When no neighbour is, it rests for ever longer. There is one for each size of step.
class SplitTuner {
 public:
  // It stays between `lowest` and `highest`, in level and in depth.
  SplitTuner(SplitChoice first, SplitChoice lowest, SplitChoice highest);

  // For the next step.
  [[nodiscard]] SplitChoice choice() const { return resting_ == 0 && trial_step_ % 2 == 0 ? challenger_ : current_; }
  [[nodiscard]] SplitChoice current() const { return current_; }
  // Whether a step of this many rows is to take choice() and be recorded. Only the usual number is, as others would
  // blur the times, and each would need graphs of its own.
  bool takes_part(int rows);
  void record(double seconds, double missed_bytes);

 private:
  struct Observation {
    double seconds;
    double missed_bytes;
  };
  // Of the challenger, as shares of a step's time.
  struct Gain {
    double estimate;
    double standard_error;
  };

  [[nodiscard]] SplitChoice neighbour(int direction) const;
  [[nodiscard]] Gain measure_gain() const;
  void count_loss();
  void start_trial();

  SplitChoice lowest_;
  SplitChoice highest_;
  SplitChoice current_;
  SplitChoice challenger_;
  int usual_rows_ = 0;
  int votes_ = 0;  // for that number, less those against
  int direction_ = 0;
  int losses_ = 0;   // in a row
  int resting_ = 0;  // steps until the next trial
  int trial_step_ = 0;
  std::vector<Observation> of_arm_[2];  // the challenger's, then the current choice's
};

}  // namespace tandem
