#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "weights/dense_weights.h"

namespace tandem {

struct RopeFrequencies {
  std::vector<float> of_pair;
  float magnitude = 1;  // what transformers multiplies cos and sin by
};

RopeFrequencies plain_frequencies(int dimensions, double theta);

// `scaling` is a config's rope_scaling or rope_parameters: empty, or of type default, linear, llama3 or yarn.
RopeFrequencies scaled_frequencies(int dimensions, double theta, const Config& scaling, int max_positions);

// What DeepSeek-V3 multiplies its attention scores by, with that section.
float yarn_score_gain(const Config& scaling);

// A Rope whose frequencies are among the weights.
class Rotation {
 public:
  Rotation(DenseWeights& weights, const RopeFrequencies& frequencies, bool adjacent);

  // For the last dimensions of a head.
  [[nodiscard]] Rope of_head(int head_dim) const {
    return {frequencies_.get(), pairs_, head_dim - 2 * pairs_, adjacent_, magnitude_};
  }
  [[nodiscard]] Rope at_start() const { return of_head(2 * pairs_); }
  [[nodiscard]] int dimensions() const { return 2 * pairs_; }

 private:
  DeviceArray<const float> frequencies_;
  int pairs_;
  bool adjacent_;
  float magnitude_;
};

}  // namespace tandem
