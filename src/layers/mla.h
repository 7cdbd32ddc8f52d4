#pragma once

#include <optional>
#include <string>

#include "layers/block.h"
#include "layers/compressor.h"
#include "layers/rope.h"
#include "layers/tensor_parallel.h"

namespace tandem {

struct MlaSpec {
  int hidden = 0;
  int heads = 0;
  int q_lora_rank = 0;
  int kv_lora_rank = 0;
  int plain_dim = 0;  // qk_nope_head_dim: the dimensions of a head that are not rotated
  int value_dim = 0;
  int index_heads = 0;                // 0 without an indexer
  int index_keep = 0;                 // tokens, or blocks of them
  int index_block_shift = 0;          // if not 0, the indexer pools 1 << this tokens into each key
  bool index_adjacent_pairs = false;  // how the indexer rotates, which may differ from attention
  bool reuses_selection = false;      // of the latest layer with an indexer, and has none itself
  bool shares_selection = false;      // some layer of the model does that
  float epsilon = 0;
  float scale = 1;
  Storage storage;
  bool quantizes_all = true;  // or kv_b_proj and the indexer are published in BF16
  const char* norm_dtype = "BF16";
};

// Multi-head latent attention (MLA), as in DeepSeek-V3, in its absorbed form. The cache holds, for each token, a latent
// of kv_lora_rank values and one rotated key, which all heads share. Keys and values are never expanded: the key matrix
// is applied to the queries instead, and the value matrix to attention's output.
// V3.2 adds an indexer, which picks the index_keep earlier tokens that each token attends to. In GLM-5.2 most layers
// have none, and attend to what an earlier layer picked. GLM-5.3-Flash rotates nothing, and picks blocks of tokens.
// A rank holds a range of the heads, and replicates the latents, their cache and the indexer.
class Mla final : public Block {
 public:
  Mla(ModelParts& parts, const std::string& prefix, const MlaSpec& spec, Rotation rotation);

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  struct Indexer {
    const Matrix& query_up;
    DeviceArray<const float> key_norm;
    DeviceArray<const float> key_bias;
    const PagedCache& keys;
    HeadRounding rounding;
    Activation queries;
    std::optional<Compressor> pooling;
  };

  [[nodiscard]] Storage rarely_quantized() const { return spec_.quantizes_all ? spec_.storage : Storage{}; }
  void declare_head_matrices(DenseWeights& weights, const std::string& prefix);
  // Adds the matrices that read the layer's input to `down`.
  void declare_indexer(ModelParts& parts, const std::string& prefix, std::vector<MatrixSource>& down);
  // Caches the indexer's keys, and writes the top-k. `inputs` is the new key, any gates of its pooling, and
  // then the heads' weights.
  void select(const Pass& pass, const Indexer& indexer, const LinearInput& query_latent, Rows inputs) const;
  // If not, every token is attended to, and no top-k is made.
  [[nodiscard]] bool is_sparse(const Step& step) const {
    return spec_.index_keep > 0 && step.position_limit >> spec_.index_block_shift > spec_.index_keep;
  }

  MlaSpec spec_;
  RankRange heads_;
  Rotation rotation_;
  Linear down_;                       // the query's latent, the latent, the rotated key, then the indexer's inputs
  const Matrix* query_up_ = nullptr;  // all heads' plain dimensions, then all heads' rotated ones
  const Matrix* key_up_ = nullptr;    // [kv_lora_rank, plain_dim] for each head
  const Matrix* value_up_ = nullptr;  // [value_dim, kv_lora_rank] for each head
  const Matrix* output_ = nullptr;
  DeviceArray<const float> query_norm_;
  DeviceArray<const float> latent_norm_;
  const PagedCache& cache_;
  std::optional<Indexer> indexer_;
  Activation selected_;  // [tokens, index_keep] of int32_t
  Activation latents_;
  Activation queries_;
  Activation absorbed_;  // [tokens, heads * kv_lora_rank]: the queries, overwritten by attention's output
  Activation values_;
};

}  // namespace tandem
