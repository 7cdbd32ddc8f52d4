#pragma once

// DeepSeek-V4's hyper-connections (mHC): a token has four residuals, which are mixed before and after each block.

#include "backend/ops/activations.h"

namespace tandem {

inline constexpr int kResiduals = 4;
inline constexpr int kHyperMixes = kResiduals * (2 + kResiduals);  // pre[4], post[4], then comb[from, to]

struct HyperConnection {
  const float* projection = nullptr;  // [outputs, kResiduals * hidden]
  const float* base = nullptr;        // [outputs]
  const float* scale = nullptr;       // one each for pre, post and comb
  int outputs = 0;                    // kHyperMixes, or kResiduals where the residuals end
  int sinkhorn_iterations = 0;
  float mix_epsilon = 0;
  float norm_epsilon = 0;
  const float* norm_weight = nullptr;  // [hidden], for the collapsed residual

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

}  // namespace tandem
