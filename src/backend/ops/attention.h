#pragma once

// Arguments of the back ends' operations, with the arithmetic that is the same on every device.

#include <cmath>
#include <cstdint>

#include "backend/views.h"
#include "formats/packed_layout.h"

namespace tandem {

inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxPositionalDim = 64;
inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxPicks = 32;
inline constexpr int kIndexHeadDim = 128;
inline constexpr int kMaxIndexHeads = 128;
inline constexpr int kMaxRankedTokens = 64;

// The largest arguments that operations will get, from which a back end sizes its scratch memory.
struct StepLimits {
  int tokens = 0;
  int sampled_rows = 0;
  int vocabulary = 0;
  int hidden = 0;
  int widest_input = 0;  // of linear()
  int picks = 0;
  int expert_width = 0;
  int expert_slices = 1;
  int index_entries = 0;  // that one token can choose from
};

TANDEM_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// The comparisons let NaN through, so that it reaches the logits and fails the request.
TANDEM_INLINE float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = lesser(greater(up, -limit), limit);
  return gate * sigmoid(gate) * up;
}

// ---- Attention

struct Rope {
  const float* frequencies = nullptr;
  int pairs = 0;
  int first = 0;          // the first rotated dimension of a head
  bool adjacent = false;  // pairs are (2i, 2i + 1) rather than (i, i + pairs)
  float magnitude = 1;    // multiplies cos and sin
  float direction = 1;    // -1 undoes a rotation

  [[nodiscard]] TANDEM_INLINE float angle(int position, int pair) const {
    return direction * static_cast<float>(position) * frequencies[pair];
  }
  TANDEM_INLINE void rotate(float* head, int pair, float cosine, float sine) const {
    float* a = head + first + (adjacent ? 2 * pair : pair);
    float* b = a + (adjacent ? 1 : pairs);
    const float rotated_a = (*a * cosine - *b * sine) * magnitude;
    *b = (*a * sine + *b * cosine) * magnitude;
    *a = rotated_a;
  }
};

// The rounding that a model was trained with.
enum class HeadRounding : uint8_t {
  kNone,
  kFp8BeforeRope,  // E4M3 in runs of 64, on the dimensions before the rotated ones
  kHadamardFp4,    // a Hadamard transform, then E2M1 in runs of 32
  kHadamardFp8,    // a Hadamard transform, then E4M3 in runs of 128
};

// For each head of each row, in place and in this order: bias, norm, RoPE, rounding, and copies.
// With a cache of ratio r, only a token that completes an entry takes part, at the position of that entry's first.
struct HeadTransform {
  int head_dim = 0;
  bool normalize = false;
  const float* norm_weight = nullptr;  // [head_dim], optional
  float epsilon = 0;
  Rope rope;
  HeadRounding rounding = HeadRounding::kNone;
  PagedCache cache;  // optional
  int cache_column = 0;
  Bf16* copy = nullptr;              // optional, [tokens, width of the rows]
  const float* bias = nullptr;       // optional, [width of the rows]
  const float* norm_bias = nullptr;  // optional, [head_dim]; makes the RMS norm a layer norm

  [[nodiscard]] TANDEM_INLINE bool starts_rounding_with_hadamard() const {
    return rounding == HeadRounding::kHadamardFp4 || rounding == HeadRounding::kHadamardFp8;
  }
};

// Softmax attention over a window of recent keys and over cached entries. A key row holds `kv_heads` heads, and its
// values start `value_column` later: 0 where keys are their own values. The output may replace the queries.
struct Attention {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;  // a multiple of 16
  int value_column = 0;
  float scale = 1;
  const float* sinks = nullptr;  // [heads], optional
  RecentRows window;             // BF16, optional
  PagedCache entries;            // optional
  // Optional, [tokens, max_selected]. Read only for a token that has more entries than that.
  const int32_t* selected = nullptr;
  int max_selected = 0;
  // Dimensions that follow a key's head, and count in the scores alone. Only with one head of keys.
  int positional_dim = 0;
  Rows positional_queries;  // [tokens, heads * positional_dim]

  [[nodiscard]] TANDEM_INLINE const float* positional_query(int index, int head) const {
    return positional_queries.row(index) + head * positional_dim;
  }
};

// The keys that one token attends to, as one list: first its sliding window, newest first, and then its cache entries,
// or those that the indexer selected. It refers to `attention` and `step`, which must outlive it.
class VisibleKeys {
 public:
  TANDEM_INLINE VisibleKeys(const Attention& attention, const Step& step, int index)
      : attention_(attention),
        step_(step),
        token_(step.tokens[index]),
        index_(index),
        in_window_(lesser(attention.window.capacity, token_.position + 1)),
        entries_(attention.entries.entries_at(token_.position)) {
    if (attention.selected != nullptr && entries_ > attention.max_selected) {
      entries_ = attention.max_selected;
      selected_ = attention.selected + static_cast<size_t>(index) * attention.max_selected;
    }
  }

  [[nodiscard]] TANDEM_INLINE int count() const { return in_window_ + entries_; }
  // Its row is then all BF16. Otherwise it is an entry.
  [[nodiscard]] TANDEM_INLINE bool in_window(int key) const { return key < in_window_; }
  [[nodiscard]] TANDEM_INLINE std::byte* row(int key) const {
    if (in_window(key)) return attention_.window.row<std::byte>(token_, index_, key);
    key -= in_window_;
    return attention_.entries.entry(step_, token_.slot, selected_ != nullptr ? selected_[key] : key);
  }

 private:
  const Attention& attention_;
  const Step& step_;
  StepToken token_;
  int index_;
  int in_window_;
  int entries_;
  const int32_t* selected_ = nullptr;
};

// Pools each `ratio` tokens into one row, each channel under its own softmax.
struct Compression {
  int ratio = 0;
  int width = 0;
  // Whether the previous block's tokens are members too. They take part through the first `width` of their
  // 2 * width channels, and this block's tokens through the last.
  bool overlap = false;
  RecentRows projections;                // FP32 rows: the values' channels, then the gates'
  const float* position_bias = nullptr;  // [ratio, channels]

  [[nodiscard]] TANDEM_INLINE int channels() const { return overlap ? 2 * width : width; }
  [[nodiscard]] TANDEM_INLINE int members() const { return overlap ? 2 * ratio : ratio; }

  // One channel of the entry that `token`, row `index` of the step, completes.
  [[nodiscard]] TANDEM_INLINE float pool(const StepToken& token, int index, int channel) const {
    float peak = -INFINITY;
    float total = 0;
    float sum = 0;
    const int count = lesser(members(), token.position + 1);
    for (int back = 0; back < count; ++back) {
      const float* row = projections.row<const float>(token, index, back);
      const int column = overlap && back < ratio ? width + channel : channel;
      const float gate = row[channels() + column] + position_bias[(ratio - 1 - back % ratio) * channels() + column];
      const float new_peak = greater(peak, gate);
      const float decay = expf(peak - new_peak);
      const float share = expf(gate - new_peak);
      total = total * decay + share;
      sum = sum * decay + share * row[column];
      peak = new_peak;
    }
    return sum / total;
  }
};

// Picks each token's `keep` best entries by sum over heads of weight * relu(query . key), in order of index.
// Of equal scores the earlier entry wins. A token with no more than `keep` entries is skipped.
struct Selection {
  Rows queries;       // [tokens, heads * kIndexHeadDim]
  Rows head_weights;  // [tokens, heads]
  PagedCache keys;
  int keep = 0;
  int32_t* selected = nullptr;  // [tokens, keep]
};

// ---- Hyper-connections

inline constexpr int kStreams = 4;
inline constexpr int kHyperMixes = kStreams * (2 + kStreams);  // pre[4], post[4], then comb[from, to]

struct HyperConnection {
  const float* projection = nullptr;  // [outputs, kStreams * hidden]
  const float* base = nullptr;        // [outputs]
  const float* scale = nullptr;       // one each for pre, post and comb
  int outputs = 0;                    // kHyperMixes, or kStreams where the streams end
  int sinkhorn_iterations = 0;
  float mix_epsilon = 0;
  float norm_epsilon = 0;
  const float* norm_weight = nullptr;  // [hidden], for the collapsed stream

  // pre and post are final; comb still needs the Sinkhorn steps.
  [[nodiscard]] TANDEM_INLINE float mix(int index, float projected) const {
    const int part = lesser(index / kStreams, 2);
    const float logit = projected * scale[part] + base[index];
    if (part == 0) return sigmoid(logit) + mix_epsilon;
    return part == 1 ? 2 * sigmoid(logit) : logit;
  }
};

// One channel of all streams, `hidden` apart, takes in a block's output.
TANDEM_INLINE void expand_channel(float* streams, int hidden, const float* mixes, float output) {
  float old[kStreams];
  for (int from = 0; from < kStreams; ++from) old[from] = streams[from * hidden];
  for (int to = 0; to < kStreams; ++to) {
    float sum = mixes[kStreams + to] * output;
    for (int from = 0; from < kStreams; ++from) sum += mixes[(2 + from) * kStreams + to] * old[from];
    streams[to * hidden] = sum;
  }
}

// ---- Experts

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
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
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
  int most_picks = INT32_MAX;  // how many of a call's picks can be of experts that are present
};

// How many of `count` slices, from the first on, one kernel can take together.
inline int count_alike(const ExpertSlice* shapes, int count) {
  int alike = 1;
  while (alike < count && shapes[alike].down.has_panels_like(shapes[0].down) &&
         shapes[alike].bytes() == shapes[0].bytes())
    ++alike;
  return alike;
}

// The last part of the width of each picked expert that is in RAM but not on the GPU.
struct TailFetch {
  ExpertTable on_gpu;
  const ExpertSlice* in_ram = nullptr;  // [experts, slices], in GPU memory; its addresses are in pinned RAM
  const ExpertSlice* tails = nullptr;   // [slices], in host memory: their shapes
  const Pick* picks = nullptr;
  int pick_count = 0;              // at most kMaxFetchedPicks
  std::byte* staging = nullptr;    // room for a tail of every expert that can be picked
  ExpertSlice* fetched = nullptr;  // [experts, slices]: becomes the table of what is in `staging`
};

inline constexpr int kMaxFetchedPicks = 512;

// ---- Sampling

// logit <- (logit > 0 ? logit / repetition : logit * repetition) + bias. At most one edit per token.
struct LogitEdit {
  int32_t token;
  float repetition;
  float bias;

  [[nodiscard]] TANDEM_INLINE float apply(float logit) const {
    return (logit > 0 ? logit / repetition : logit * repetition) + bias;
  }
};

// In order: edits, the mask, temperature, then top-k, top-p and min-p, each judged on the whole distribution. Tokens
// that tie at a cut all stay.
struct SampleSpec {
  int32_t given_token = -1;  // if not negative, nothing is drawn and this token is scored
  float temperature = 0;
  int32_t top_k = 0;  // 0 for all
  float top_p = 1;
  float min_p = 0;
  int32_t ranked = 0;  // how many of the likeliest tokens to report
  uint64_t seed = 0;   // differs for every draw
  const LogitEdit* edits = nullptr;
  int32_t edit_count = 0;
  const uint32_t* allowed = nullptr;  // optional: a bit for each token that may be drawn, the lowest first

  // The token with the highest logit / temperature + noise is a fair draw.
  [[nodiscard]] TANDEM_INLINE float gumbel_noise(int token) const {
    uint64_t z = seed + 0x9e3779b97f4a7c15ULL * (static_cast<uint64_t>(token) + 1);
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    // Small values of `uniform` decide the draw, and floats are dense there.
    const float uniform = lesser((static_cast<float>((z ^ (z >> 31)) >> 16) + 0.5F) * 0x1p-48F, 1 - 0x1p-24F);
    return -logf(-log1pf(-uniform));
  }
};

struct RankedToken {
  int32_t token;
  float logprob;  // before edits and temperature
};

struct Sample {
  RankedToken chosen;  // its token is -1 if the logits were not finite, or edits and mask left nothing to draw
  RankedToken ranked[kMaxRankedTokens];
};

}  // namespace tandem
