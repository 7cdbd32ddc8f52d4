#pragma once

#include <optional>
#include <string>

#include "layers/block.h"
#include "layers/compressed_entries.h"
#include "layers/tensor_parallel.h"

namespace tandem {

inline constexpr int kDraftBlock = 5;  // rows that DSpark drafts at once

struct CompressedAttentionSpec {
  int hidden = 0;
  int heads = 0;
  int head_dim = 0;
  int q_lora_rank = 0;
  int output_groups = 0;
  int o_lora_rank = 0;
  int window = 0;
  float epsilon = 0;
  Storage storage;
  bool normalizes_heads = true;  // of the queries
  HeadRounding window_rounding = HeadRounding::kFp8BeforeRope;
  CompressedEntriesSpec entries;
  // For DSpark: a segment's rows see each other and the window before them, and only store_keys() adds to that.
  bool attends_in_blocks = false;
};

// DeepSeek-V4's and V4.1's attention. Each token has one vector of head_dim values, which all heads use as both key and
// value. A token attends to a sliding window of those, kept in a ring, and to the compressed entries of the whole
// context, kept in pages. A rank holds a range of the heads, and replicates the window and the entries.
class CompressedAttention final : public Block {
 public:
  CompressedAttention(ModelParts& parts, const std::string& prefix, const CompressedAttentionSpec& spec,
                      Rotation rotation, EntryCaches& latest);

  void forward(const Pass& pass, Rows x, Rows out) const override;
  void store_keys(const Pass& pass, Rows x) const;

 private:
  void declare_heads(ModelParts& parts, const std::string& prefix);
  [[nodiscard]] TransformedHeads keys_in(Rows latents) const;

  CompressedAttentionSpec spec_;
  RankHeads own_;  // its groups are o_groups
  Rotation rotation_;
  Linear down_;  // the query's latent, then the key
  const Matrix* query_up_ = nullptr;
  const Matrix* output_down_ = nullptr;
  const Matrix* output_up_ = nullptr;
  DeviceArray<const float> query_norm_;
  DeviceArray<const float> key_norm_;
  DeviceArray<const float> sinks_;
  const RecentRows& window_;
  std::optional<CompressedEntries> entries_;
  Activation latents_;
  Activation queries_;
  Activation fresh_keys_;  // this step's keys in BF16, until they enter the window
  Activation attended_;
  Activation output_latent_;
};

}  // namespace tandem
