#pragma once

#include <optional>
#include <string>

#include "layers/block.h"
#include "layers/block_indexer.h"
#include "layers/tensor_parallel.h"

namespace tandem {

enum class QueryKeyNorm : uint8_t { kNone, kPerHead, kAcrossHeads };

struct GqaSpec {
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  QueryKeyNorm norm = QueryKeyNorm::kNone;
  float epsilon = 0;
  float scale = 1;  // on the scores
  Storage storage;
  bool biases = false;  // on queries, keys and values; not with a norm across heads
  bool gated = false;   // in q_proj a gate follows each head, and its sigmoid multiplies that head's output
  BlockIndexerSpec indexer;
};

// Grouped-query attention (GQA), causal over the whole context or over what an indexer picks. RoPE rotates the first
// dimensions of each head. A rank holds a range of the query heads, and the KV heads that those read.
class Gqa final : public Block {
 public:
  Gqa(ModelParts& parts, const std::string& prefix, const GqaSpec& spec, Rotation rotation);

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  [[nodiscard]] Rows measure_across_heads(const Pass& pass, Rows queries, Rows keys) const;

  GqaSpec spec_;
  RankHeads own_;
  Rotation rotation_;
  Linear qkv_;
  const Matrix* output_ = nullptr;
  DeviceArray<const float> query_norm_;
  DeviceArray<const float> key_norm_;
  DeviceArray<const float> query_bias_;
  DeviceArray<const float> key_bias_;
  DeviceArray<const float> value_bias_;
  const PagedCache* cache_ = nullptr;  // for each token, this rank's keys and then its values
  std::optional<BlockIndexer> indexer_;
  Activation projected_;     // queries, keys, values, then any gates
  Activation attended_;      // [tokens, this rank's heads * head_dim]
  Activation mean_squares_;  // [tokens, 2]: of the queries and of the keys, for a norm across heads
};

}  // namespace tandem
