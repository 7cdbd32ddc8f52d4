#pragma once

// Arguments of attention and of the operations that fill the KV cache, with the arithmetic that every device shares.

#include <cmath>
#include <cstdint>

#include "backend/views.h"
#include "formats/packed_layout.h"

namespace tandem {

inline constexpr int kMaxHeadDim = 512;
inline constexpr int kMaxPositionalDim = 64;
inline constexpr int kIndexHeadDim = 128;
inline constexpr int kMaxIndexHeads = 128;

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
  // Optional, [tokens, 1]: see Backend::mean_squares(). The norm is then across the heads, and its weight is as wide
  // as the rows.
  Rows mean_squares;

  [[nodiscard]] TANDEM_INLINE bool starts_rounding_with_hadamard() const {
    return rounding == HeadRounding::kHadamardFp4 || rounding == HeadRounding::kHadamardFp8;
  }
};

struct TransformedHeads {
  HeadTransform transform;
  Rows x;
};

inline constexpr int kMostTransformsAtOnce = 4;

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
  // Dimensions at the end of an entry, which all heads share and which count in the scores alone.
  int positional_dim = 0;
  Rows positional_queries;  // [tokens, heads * positional_dim]
  Rope output_rope;         // optional, of adjacent pairs: rotates each head of the output by its token's position

  [[nodiscard]] TANDEM_INLINE const float* positional_query(int index, int head) const {
    return positional_queries.row(index) + head * positional_dim;
  }
  // For a part of the step that starts at this row.
  [[nodiscard]] Attention from_row(int first) const {
    Attention part = *this;
    if (window.capacity > 0) part.window.fresh += first * window.fresh_stride;
    if (selected != nullptr) part.selected += static_cast<size_t>(first) * max_selected;
    if (positional_dim > 0) part.positional_queries = positional_queries.rows(first, positional_queries.count - first);
    return part;
  }
};

// What makes each head's keys and values from MLA's latents.
struct MlaHeads {
  Matrix key_up;    // [heads * latent, plain query's width]: each head's is transposed
  Matrix value_up;  // [heads * value's width, latent]
  Rows absorbed;    // room for [tokens, heads * latent]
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
  [[nodiscard]] TANDEM_INLINE bool are_selected() const { return selected_ != nullptr; }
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
      const float weight = expf(gate - new_peak);
      total = total * decay + weight;
      sum = sum * decay + weight * row[column];
      peak = new_peak;
    }
    return sum / total;
  }
};

// Picks each token's `keep` best entries by sum over heads of weight * relu(query . key), in order of index.
// Of equal scores the earlier entry wins. A token with no more than `keep` entries is skipped.
struct IndexerTopK {
  Rows queries;       // [tokens, heads * kIndexHeadDim]
  Rows head_weights;  // [tokens, heads]
  PagedCache keys;
  int keep = 0;
  int32_t* selected = nullptr;  // [tokens, keep]
};

}  // namespace tandem
