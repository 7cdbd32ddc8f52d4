#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "weights/dense_weights.h"

namespace tandem {

struct RopeFrequencies {
  std::vector<float> of_pair;  // radians per position, for each pair of rotated dimensions
  float magnitude = 1;         // what transformers multiplies cos and sin by
};

// `scaling` is one flat section with the keys of rope_parameters. Its rope_type is absent, default, linear, llama3 or
// yarn. `max_positions` is the trained length if it gives none.
RopeFrequencies scaled_frequencies(int dimensions, double theta, const Config& scaling, int max_positions);

// The factor that DeepSeek-V3 puts on its attention scores under that scaling: the square of YaRN's mscale.
float yarn_score_gain(const Config& scaling);

// A model's RoPE. Its frequencies are stored with the dense weights, and copies of a Rotation share them. A pair is
// dimensions (2i, 2i + 1) if `adjacent`, and else (i, i + dimensions / 2).
class Rotation {
 public:
  // Rotates nothing.
  Rotation() = default;
  Rotation(DenseWeights& weights, const RopeFrequencies& frequencies, bool adjacent);

  // Rotates the last dimensions of a head.
  [[nodiscard]] Rope of_head(int head_dim) const {
    return {frequencies_.get(), pairs_, head_dim - 2 * pairs_, adjacent_, magnitude_};
  }
  // Rotates the first dimensions of a head.
  [[nodiscard]] Rope at_start() const { return of_head(2 * pairs_); }
  [[nodiscard]] int dimensions() const { return 2 * pairs_; }

 private:
  DeviceArray<const float> frequencies_;
  int pairs_ = 0;
  bool adjacent_ = false;
  float magnitude_ = 1;
};

}  // namespace tandem
