#pragma once

#include <string>

#include "layers/compressor.h"
#include "layers/rope.h"

namespace tandem {

struct BlockIndexerSpec {
  int heads = 0;        // 0 for no indexer
  int block_shift = 0;  // a block has 1 << this tokens
  int keep = 0;         // blocks
};

// Qwen3.8-Flash-Next's indexer, which picks the blocks of tokens that all heads of a token attend to. A block's key is
// the mean of its tokens'. Every rank does all of it.
class BlockIndexer {
 public:
  BlockIndexer(ModelParts& parts, const std::string& prefix, const BlockIndexerSpec& spec, int hidden, float epsilon,
               Rotation rotation);

  [[nodiscard]] AttentionCost cost() const {
    return {2.0 * spec_.heads * kIndexHeadDim, keys_.entry_bytes(), keys_.ratio};
  }
  // Caches the keys of the blocks that this step completes, and puts its selection in `attention`.
  void select(const Pass& pass, Rows x, Attention& attention) const;

 private:
  BlockIndexerSpec spec_;
  float epsilon_;
  Rotation rotation_;
  Linear projection_;  // the queries, then the key
  DeviceArray<const float> query_norm_;
  DeviceArray<const float> key_norm_;
  Compressor compressor_;
  const PagedCache& keys_;
  Activation projected_;
  Activation selected_;
};

}  // namespace tandem
