#pragma once

#include <algorithm>
#include <cmath>

namespace tandem {

// What a step's time depends on.
struct StepLoad {
  double tokens = 0;
  double attended = 0;  // pairs of a token and an earlier one

  void add(int position, int count) {
    tokens += count;
    attended += count * (position + count / 2.0);
  }
};

// Learns how much a step may hold and still take no more than a set time.
class StepPace {
 public:
  static constexpr double kSeconds = 1;

  // How many tokens from `position` on fit beside what the step holds already.
  [[nodiscard]] int tokens_beside(const StepLoad& held, int position) const {
    constexpr double kLeast = 16;
    constexpr double kMost = 1 << 20;
    const double by_attention =
        std::sqrt(1.0 * position * position + 2 * std::max(limit_.attended - held.attended, 0.0)) - position;
    return static_cast<int>(std::clamp(std::min(limit_.tokens - held.tokens, by_attention), kLeast, kMost));
  }

  // Tokens share the reading of weights, so time grows more slowly than the load. Scaling a fast step up is thus safe,
  // while a slow one has to shrink by more than its excess.
  void record(const StepLoad& load, double seconds) {
    const double room = kSeconds / std::max(seconds, 1e-6);
    const auto update = [&](double& limit, double seen) {
      limit = room >= 1 ? std::max(limit, seen * room) : std::min(limit, seen * room * room);
    };
    update(limit_.tokens, load.tokens);
    update(limit_.attended, load.attended);
  }

 private:
  StepLoad limit_;
};

}  // namespace tandem
