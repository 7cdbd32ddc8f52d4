#pragma once

// Arguments of linear attention, with the arithmetic that every device shares.

#include <cmath>
#include <cstdint>

#include "backend/ops/activations.h"
#include "backend/views.h"

namespace tandem {

inline constexpr int kDeltaHeadDim = 128;  // of keys and of values
inline constexpr int kDeltaStateFloats = kDeltaHeadDim * kDeltaHeadDim;

// Filters each channel over a sequence's latest tokens, with zeros before its start, and then applies SiLU.
struct CausalConv {
  RecentRows inputs;               // FP32; the ring holds one row fewer than there are taps
  const float* weights = nullptr;  // [taps, channels], this token's tap first
  int channels = 0;

  // For `token`, which is row `index` of the step.
  [[nodiscard]] TANDEM_INLINE float filter(const StepToken& token, int index, int channel) const {
    float sum = 0;
    for (int back = 0; back <= lesser(inputs.capacity, token.position); ++back)
      sum += weights[back * channels + channel] * inputs.row<const float>(token, index, back)[channel];
    return sum * sigmoid(sum);
  }
};

// Where a value head finds its inputs. Checkpoints order the heads in several ways.
struct DeltaHead {
  int32_t key_head;
  int32_t beta_column;  // of DeltaRule::gates
  int32_t decay_column;
};

struct DeltaGates {
  float decay;
  float beta;
};

// The gated delta rule. Each value head has a state S of [keys, values] in FP32, which is zero at position 0. For each
// token, S <- decay * S, then S <- S + beta * k (v - S'k)', and the output is scale * S'q.
struct DeltaRule {
  Rows queries;  // [tokens, key heads * kDeltaHeadDim], like `keys`
  Rows keys;
  Rows values;  // [tokens, value heads * kDeltaHeadDim], like the output
  Rows gates;
  const DeltaHead* heads = nullptr;    // [value heads], like the next two
  const float* decay_rates = nullptr;  // negative
  const float* decay_biases = nullptr;
  float scale = 1;
  RecurrentState state;  // a head after the other; the order within a head is the back end's own

  [[nodiscard]] TANDEM_INLINE int value_heads() const { return values.width / kDeltaHeadDim; }
  [[nodiscard]] TANDEM_INLINE DeltaGates gates_of(int row, int head) const {
    const float time_step = softplus(gates.row(row)[heads[head].decay_column] + decay_biases[head]);
    const float exponent = decay_rates[head] * time_step;
    // What is left below this is far under rounding, and subnormal products would stall a CPU.
    constexpr float kLeastExponent = -40;
    return {exponent < kLeastExponent ? 0 : expf(exponent), sigmoid(gates.row(row)[heads[head].beta_column])};
  }
};

}  // namespace tandem
