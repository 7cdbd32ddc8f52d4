#pragma once

// Models in which a token has four residuals, side by side in one row. With DeepSeek-V4's hyper-connections (mHC) they
// are mixed before and after each block.

#include <cstdint>

#include "backend/ops/activations.h"
#include "backend/views.h"

namespace tandem {

inline constexpr int kResiduals = 4;
inline constexpr int kHyperMixes = kResiduals * (2 + kResiduals);  // pre[4], post[4], then comb[from, to]

// What weights the residuals in a block's input.
enum class Collapse : uint8_t {
  kOwnPre,
  kEarlierPre,  // that of the connection before
  kMean,
};

struct HyperConnection {
  const float* projection = nullptr;  // [outputs, kResiduals * hidden]
  const float* base = nullptr;        // [outputs]
  const float* scale = nullptr;       // one each for pre, post and comb
  int outputs = 0;                    // kHyperMixes; where the residuals end, kResiduals or none
  int sinkhorn_iterations = 0;
  float mix_epsilon = 0;
  float norm_epsilon = 0;
  const float* norm_weight = nullptr;  // [hidden], for the collapsed residual
  Collapse collapse = Collapse::kOwnPre;

  // pre and post are final; comb still needs the Sinkhorn steps.
  [[nodiscard]] TANDEM_INLINE float mix(int index, float projected) const {
    const int part = lesser(index / kResiduals, 2);
    const float logit = projected * scale[part] + base[index];
    if (part == 0) return sigmoid(logit) + mix_epsilon;
    return part == 1 ? 2 * sigmoid(logit) : logit;
  }
};

// One channel of all residuals, `hidden` apart, takes in a block's output.
TANDEM_INLINE void expand_channel(float* residuals, int hidden, const float* mixes, float output) {
  float old[kResiduals];
  for (int from = 0; from < kResiduals; ++from) old[from] = residuals[from * hidden];
  for (int to = 0; to < kResiduals; ++to) {
    float sum = mixes[kResiduals + to] * output;
    for (int from = 0; from < kResiduals; ++from) sum += mixes[(2 + from) * kResiduals + to] * old[from];
    residuals[to * hidden] = sum;
  }
}

// Of one channel of all residuals, `hidden` apart like their gates.
TANDEM_INLINE float gated_sum(const float* gates, const float* residuals, int hidden) {
  float sum = 0;
  for (int i = 0; i < kResiduals * hidden; i += hidden) sum += sigmoid(gates[i]) * residuals[i];
  return sum;
}

// Adds what an n-gram table recalls to each residual, as far as that residual agrees with its key.
struct Recall {
  Rows keys;                            // like the residuals. Each is overwritten with what its residual has gained.
  Rows values;                          // [tokens, hidden]
  const float* weights = nullptr;       // of the products of a residual and its key, which are both normalised first
  const float* more_weights = nullptr;  // optional: further factors of those
  float epsilon = 0;

  [[nodiscard]] TANDEM_INLINE float weight(int column) const {
    return weights[column] * (more_weights != nullptr ? more_weights[column] : 1);
  }
  // From sums over one residual's channels.
  [[nodiscard]] TANDEM_INLINE float gate(float products, float key_squares, float residual_squares) const {
    const auto width = static_cast<float>(values.width);
    const float score = products / sqrtf(key_squares / width + epsilon) / sqrtf(residual_squares + width * epsilon);
    return sigmoid(copysignf(sqrtf(greater(fabsf(score), 1e-6F)), score));
  }
};

}  // namespace tandem
