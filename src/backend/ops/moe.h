#pragma once

// Arguments of the router and of the routed experts, with the arithmetic that every device shares.

#include <cmath>
#include <cstdint>

#include "backend/ops/activations.h"
#include "formats/packed_layout.h"

namespace tandem {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxPicks = 32;

enum class RouterScore : uint8_t { kSoftmax, kSqrtSoftplus, kSigmoid };

TANDEM_INLINE float sum_of_two_best(const float* values, int count) {
  float best = -INFINITY;
  float second = -INFINITY;
  for (int i = 0; i < count; ++i) {
    second = fmaxf(second, fminf(best, values[i]));
    best = fmaxf(best, values[i]);
  }
  return best + second;
}

struct Router {
  RouterScore score = RouterScore::kSoftmax;
  int picks = 0;
  bool normalize = false;  // the picked weights sum to `scale`
  float scale = 1;
  const float* bias = nullptr;              // optional; sways the choice but not the weights
  const int32_t* picks_by_token = nullptr;  // optional, [vocabulary, picks]; replaces the choice
  // Equal runs of experts. Picks come only from those whose two best experts, biased, score highest together.
  int groups = 1;
  int kept_groups = 1;

  [[nodiscard]] TANDEM_INLINE bool keeps_group(const float* group_scores, int group) const {
    int better = 0;
    for (int other = 0; other < groups; ++other) {
      const bool wins_tie = other < group && group_scores[other] == group_scores[group];
      better += group_scores[other] > group_scores[group] || wins_tie ? 1 : 0;
    }
    return better < kept_groups;
  }
  // Softmax scores still need dividing by their sum.
  [[nodiscard]] TANDEM_INLINE float score_of(float logit, float peak_logit) const {
    if (score == RouterScore::kSoftmax) return expf(logit - peak_logit);
    if (score == RouterScore::kSigmoid) return sigmoid(logit);
    return sqrtf(softplus(logit));
  }
  // Turns a picked expert's score into its weight.
  [[nodiscard]] TANDEM_INLINE float weight_factor(float total, float picked_total) const {
    if (normalize) return scale / (picked_total + 1e-20F);
    return score == RouterScore::kSoftmax ? scale / total : scale;
  }
};

struct Pick {
  int32_t expert;
  float weight;
};

// A self-contained part of an expert's width. The parts' outputs add up to the expert's.
struct ExpertSlice {
  Matrix gate;  // [width, hidden]
  Matrix up;
  Matrix down;  // [hidden, width]

  [[nodiscard]] TANDEM_INLINE bool present() const { return gate.data != nullptr; }
  [[nodiscard]] TANDEM_INLINE size_t bytes() const { return gate.bytes() + up.bytes() + down.bytes(); }
  // This shape, with its three matrices one after the other.
  [[nodiscard]] TANDEM_INLINE ExpertSlice at(const std::byte* address) const {
    ExpertSlice placed = *this;
    placed.gate.data = address;
    placed.up.data = placed.gate.data + gate.bytes();
    placed.down.data = placed.up.data + up.bytes();
    return placed;
  }
};

// The experts of one layer, as one back end sees them. Those that it does not compute have null data.
struct ExpertTable {
  const ExpertSlice* slices = nullptr;  // [experts, slice_count], in the back end's memory
  // [slice_count], in host memory: what all the layer's experts share. The CPU also takes narrower ones, and then
  // computes only the start of each slice's width.
  const ExpertSlice* shapes = nullptr;
  int experts = 0;
  int slice_count = 0;
  int picks = 0;  // per token
  float swiglu_limit = INFINITY;
  int most_picks = INT32_MAX;    // how many of a call's picks can be of experts that are present
  int most_experts = INT32_MAX;  // and how many of those experts there can be
};

// How many of `count` slices, from the first on, one kernel can take together.
inline int count_alike(const ExpertSlice* shapes, int count) {
  int alike = 1;
  while (alike < count && shapes[alike].down.has_panels_like(shapes[0].down) &&
         shapes[alike].bytes() == shapes[0].bytes())
    ++alike;
  return alike;
}

inline constexpr int kMaxGuesses = 64;  // of a layer, over all of a step's tokens

// The last part of the width of each picked expert that is in RAM but not on the GPU. Each tail has a place of its own
// in `staging`.
struct TailFetch {
  ExpertTable on_gpu;
  const ExpertSlice* in_ram = nullptr;  // [experts, slices], in GPU memory; its addresses are in pinned RAM
  const ExpertSlice* tails = nullptr;   // [slices], in host memory: their shapes
  // The first `guessed_tails` experts among the guesses that miss have the first places, in order. Without picks, those
  // are what is fetched. With picks, an earlier fetch has brought them.
  const Pick* guesses = nullptr;
  int guess_count = 0;
  int guessed_tails = 0;
  const Pick* picks = nullptr;
  int pick_count = 0;
  // If that range is empty, the places of the other misses follow by the index of their first pick. Otherwise only the
  // experts in it are fetched, and placed by id.
  int first_expert = 0;
  int end_expert = 0;
  std::byte* staging = nullptr;
  ExpertSlice* fetched = nullptr;  // [experts, slices]: with picks, becomes the table of their tails
};

}  // namespace tandem
