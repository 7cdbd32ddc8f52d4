#pragma once

#include <string>

#include "layers/parts.h"
#include "layers/rope.h"
#include "layers/shares.h"

namespace tandem {

enum class QueryKeyNorm : uint8_t { kNone, kPerHead, kAcrossHeads };

struct GroupedAttentionSpec {
  int hidden = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  QueryKeyNorm norm = QueryKeyNorm::kNone;
  float epsilon = 0;
  float scale = 1;
  Storage storage;
  bool biases = false;  // on queries, keys and values; not with a norm across heads
};

// Causal attention in which groups of query heads share a key and value head. RoPE turns a head's first dimensions.
// A rank has some of the query heads, and the keys and values that those need.
class GroupedAttention {
 public:
  GroupedAttention(ModelParts& parts, const std::string& prefix, const GroupedAttentionSpec& spec, Rotation rotation);

  void forward(const Pass& pass, Rows x, Rows out) const;

 private:
  void normalize_across_heads(const Pass& pass, Rows queries, Rows keys) const;

  GroupedAttentionSpec spec_;
  HeadShare share_;
  Rotation rotation_;
  Linear qkv_;
  const Matrix* output_ = nullptr;
  DeviceArray<const float> query_norm_;
  DeviceArray<const float> key_norm_;
  DeviceArray<const float> query_bias_;
  DeviceArray<const float> key_bias_;
  DeviceArray<const float> value_bias_;
  const PagedCache* cache_ = nullptr;  // keys, then values
  Activation projected_;
  Activation attended_;
  Activation mean_squares_;  // of the queries and of the keys
};

}  // namespace tandem
