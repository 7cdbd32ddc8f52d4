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
  kMxfp8,          // E4M3 in runs of 32
  kMxfp4,          // E2M1 in runs of 32
  kNvfp4,          // E2M1 in runs of 16. Its scales are E4M3, and all the others' are powers of two.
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
  // How many of a head's first dimensions are rounded, and how many of them share a scale.
  [[nodiscard]] TANDEM_INLINE int rounded_dims() const {
    if (rounding == HeadRounding::kNone) return 0;
    return rounding == HeadRounding::kFp8BeforeRope ? rope.first : head_dim;
  }
  [[nodiscard]] TANDEM_INLINE int rounded_run() const {
    if (rounding == HeadRounding::kFp8BeforeRope) return 64;
    if (rounding == HeadRounding::kHadamardFp8) return 128;
    return rounding == HeadRounding::kNvfp4 ? 16 : 32;
  }
  // `peak` is the largest magnitude in the value's run.
  [[nodiscard]] TANDEM_INLINE float round(float value, float peak) const {
    if (rounding == HeadRounding::kNvfp4) {
      const float scale = e4m3().round(lesser(greater(peak / 6, 0x1p-9F), 448.0F), 1);
      return e2m1().round(lesser(greater(value / scale, -6.0F), 6.0F), 1) * scale;
    }
    const MiniFloat type = rounding == HeadRounding::kHadamardFp4 || rounding == HeadRounding::kMxfp4 ? e2m1() : e4m3();
    return type.round(value, type.scale_for(peak));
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
  // Optional, [tokens, max_selected]. Each names a block of 1 << block_shift entries. A token also sees the entries
  // after its last whole block. Read only for a token that has more whole blocks than that.
  const int32_t* selected = nullptr;
  int max_selected = 0;
  int block_shift = 0;
  // Dimensions at the end of an entry, which all heads share and which count in the scores alone.
  int positional_dim = 0;
  Rows positional_queries;  // [tokens, heads * positional_dim]
  Rope output_rope;         // optional, of adjacent pairs: rotates each head of the output by its token's position
  // Each row has the window of its sequence's last row in the step, and so sees later tokens. Only without entries.
  bool shares_last_window = false;

  [[nodiscard]] TANDEM_INLINE const float* positional_query(int index, int head) const {
    return positional_queries.row(index) + head * positional_dim;
  }
  // The most entries that a token sees. One that has no more sees them all.
  [[nodiscard]] TANDEM_INLINE int most_entries() const {
    return selected != nullptr ? ((max_selected + 1) << block_shift) - 1 : INT32_MAX;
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
        entries_(attention.entries.entries_at(token_.position)) {
    if (attention.shares_last_window) token_ = step.tokens[index_ += token_.rows_after];
    in_window_ = lesser(attention.window.capacity, token_.position + 1);
    if (entries_ > attention.most_entries()) {
      left_out_ = ((entries_ >> attention.block_shift) - attention.max_selected) << attention.block_shift;
      entries_ -= left_out_;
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
    if (selected_ != nullptr) {
      const int block = key >> attention_.block_shift;
      key += block < attention_.max_selected ? (selected_[block] - block) << attention_.block_shift : left_out_;
    }
    return attention_.entries.entry(step_, token_.slot, key);
  }

 private:
  const Attention& attention_;
  const Step& step_;
  StepToken token_;
  int index_;
  int in_window_;
  int entries_;
  int left_out_ = 0;
  const int32_t* selected_ = nullptr;
};

// Pools each `ratio` tokens into one row, each channel under its own softmax.
struct Compression {
  int ratio = 0;
  int width = 0;
  // Whether the previous block's tokens are members too. They take part through the first `width` of their
  // 2 * width channels, and this block's tokens through the last.
  bool overlap = false;
  RecentRows projections;                // FP32 rows: the values' channels, then any gates'
  const float* position_bias = nullptr;  // [ratio, channels], optional
  bool gated = true;                     // without gates, it takes the mean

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
      float gate = gated ? row[channels() + column] : 0;
      if (position_bias != nullptr) gate += position_bias[(ratio - 1 - back % ratio) * channels() + column];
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

// The first level of a two-level indexer: the `keep` blocks of `run` entries whose best scores are highest, always with
// the newest. One indexer chooses them, and later ones pick only within them.
struct Candidates {
  int run = 1;
  int keep = 0;
  bool chooses = false;
  int32_t* blocks = nullptr;  // [tokens, keep], ascending; unused for a token that has no more blocks than that

  // Whether a token with this many entries has blocks that are no candidates.
  [[nodiscard]] TANDEM_INLINE bool narrow(int entries) const { return blocks != nullptr && entries > keep * run; }
  [[nodiscard]] TANDEM_INLINE bool has(int index, int block) const {
    const int32_t* first = blocks + static_cast<size_t>(index) * keep;
    for (int count = keep; count > 1; count -= count / 2) first += first[count / 2] <= block ? count / 2 : 0;
    return *first == block;
  }
};

// Picks each token's `keep` best entries by sum over heads of weight * relu(query . key), in order of index.
// Of equal scores the earlier entry wins. A token with no more than `keep` entries is skipped.
struct IndexerTopK {
  Rows queries;       // [tokens, heads * kIndexHeadDim]
  Rows head_weights;  // [tokens, heads]; all 1 if it has no data
  PagedCache keys;
  int keep = 0;
  int32_t* selected = nullptr;  // [tokens, keep]
  Candidates candidates;        // optional

  [[nodiscard]] TANDEM_INLINE int heads() const { return queries.width / kIndexHeadDim; }
  [[nodiscard]] TANDEM_INLINE float weight(int index, int head) const {
    return head_weights.data != nullptr ? head_weights.row(index)[head] : 1;
  }
};

}  // namespace tandem
