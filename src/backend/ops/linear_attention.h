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
  RecentRows inputs;               // FP32; the ring reaches back as far as the last tap
  const float* weights = nullptr;  // [taps, channels], this token's tap first
  int channels = 0;
  int dilation = 1;   // tokens from one tap to the next
  bool adds = false;  // to what the output holds

  [[nodiscard]] TANDEM_INLINE int reach(const StepToken& token) const {
    return lesser(inputs.capacity, token.position);
  }
};

// Where a value head finds its inputs. Checkpoints order the heads in several ways.
struct DeltaHead {
  int32_t key_head;
  int32_t beta_column;  // of DeltaRule::gates
  int32_t decay_column;
};

// A chunk of 16 tokens must not forget so much that FP32 cannot hold the inverse.
inline constexpr float kLeastChannelLogDecay = -5;

// What one head needs to apply a token to its state again.
struct alignas(16) DeltaInputs {
  float key[kDeltaHeadDim];
  float value[kDeltaHeadDim];
  float decays[kDeltaHeadDim];
  float beta;
};

// The gated delta rule. Each value head has a state S of [keys, values] in FP32, which is zero at position 0. For each
// token, each key's row of S decays, then S <- S + beta * k (v - S'k)', and the output is scale * S'q.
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
  // Optional, like `values`. With them each key channel has a decay and a bias of its own, as in Kimi Delta Attention.
  Rows channel_gates;
  float least_log_decay = 0;  // of a channel
  // The state cannot be taken back, so tentative rows leave it alone and put their inputs here, a DeltaInputs for each
  // head. The next step starts by applying those that were kept.
  RecentRows log;

  [[nodiscard]] TANDEM_INLINE DeltaInputs& logged(const StepToken& token, int position, int head) const {
    return reinterpret_cast<DeltaInputs*>(log.in_ring(token, position))[head];
  }
  [[nodiscard]] TANDEM_INLINE int value_heads() const { return values.width / kDeltaHeadDim; }
  [[nodiscard]] TANDEM_INLINE bool decays_by_channel() const { return channel_gates.data != nullptr; }
  [[nodiscard]] TANDEM_INLINE float beta(int row, int head) const {
    return sigmoid(gates.row(row)[heads[head].beta_column]);
  }
  [[nodiscard]] TANDEM_INLINE float log_decay(int row, int head, int channel) const {
    const int column = head * kDeltaHeadDim + channel;
    if (decays_by_channel())
      return least_log_decay * sigmoid(-decay_rates[head] * (channel_gates.row(row)[column] + decay_biases[column]));
    // What is left below this is far under rounding.
    constexpr float kLeast = -40;
    const float exact = decay_rates[head] * softplus(gates.row(row)[heads[head].decay_column] + decay_biases[head]);
    return exact < kLeast ? kLeast : exact;
  }
};

}  // namespace tandem
