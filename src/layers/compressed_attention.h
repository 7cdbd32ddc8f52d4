#pragma once

#include <optional>
#include <string>

#include "layers/block.h"
#include "layers/rope.h"
#include "layers/tensor_parallel.h"

namespace tandem {

// In layers with this compression ratio, each entry also covers the block before it, and an indexer picks the entries.
inline constexpr int kIndexedRatio = 4;

struct CompressedAttentionSpec {
  int hidden = 0;
  int heads = 0;
  int head_dim = 0;
  int q_lora_rank = 0;
  int output_groups = 0;
  int o_lora_rank = 0;
  int window = 0;
  int ratio = 0;  // tokens per entry; 0 for the window alone
  int index_heads = 0;
  int index_keep = 0;
  float epsilon = 0;
  Storage storage;
};

// Pools each block of `ratio` tokens into one cached entry of `width` values, with a learned softmax for each channel.
// The projections of a block that is not yet complete wait in a ring of the sequence's slot.
class Compressor {
 public:
  Compressor(ModelParts& parts, const std::string& prefix, const CompressedAttentionSpec& spec, int width,
             HeadRounding rounding, int rounded_width);

  // The value and gate matrices. The caller fuses them with its others, and passes their outputs to pool().
  [[nodiscard]] std::vector<DenseWeights::Part> projections() const;
  [[nodiscard]] int input_width() const { return 2 * shape_.channels(); }
  [[nodiscard]] const PagedCache& cache() const { return cache_; }

  // Returns what must still be done to make entries of the pooled rows. remember() comes at any time afterwards.
  [[nodiscard]] TransformedHeads pool(const Pass& pass, const Rotation& rotation, Rows projected) const;
  void remember(const Pass& pass, Rows projected) const;

 private:
  std::string prefix_;
  Compression shape_;
  HeadRounding rounding_;
  float epsilon_;
  DeviceArray<const float> position_bias_;
  DeviceArray<const float> norm_;
  const RecentRows& pending_;
  const PagedCache& cache_;
  Activation pooled_;
};

// DeepSeek-V4's attention. Each token has one vector of head_dim values, which all heads use as both key and value.
// A token attends to a sliding window of those, kept in a ring, and to the compressed entries of the whole context,
// kept in pages. A rank holds a range of the heads, and replicates the window, the compressors and the indexer.
class CompressedAttention final : public Block {
 public:
  CompressedAttention(ModelParts& parts, const std::string& prefix, const CompressedAttentionSpec& spec,
                      Rotation rotation);

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  struct Indexer {
    Compressor compressor;
    const Matrix& query_up;
    Activation queries;
    Activation selected;
  };

  void declare_heads(ModelParts& parts, const std::string& prefix);
  // Makes entries of the blocks that this step completes.
  void compress(const Pass& pass, const Compressor& compressor, Rows x) const;
  void select(const Pass& pass, const Indexer& indexer, const LinearInput& query_latent) const;
  void remember(const Pass& pass, const RecentRows& window) const;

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
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
  Linear entry_projections_;  // for the compressor, the indexer's, and the indexer's head weights
  int index_column_ = 0;      // where the indexer's start
  Activation latents_;
  Activation queries_;
  Activation fresh_keys_;  // this step's keys in BF16, until they enter the window
  Activation entry_inputs_;
  Activation attended_;
  Activation output_latent_;
};

}  // namespace tandem
