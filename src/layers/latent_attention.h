#pragma once

#include <optional>
#include <string>

#include "layers/parts.h"
#include "layers/rope.h"
#include "layers/shares.h"

namespace tandem {

struct LatentAttentionSpec {
  int hidden = 0;
  int heads = 0;
  int query_rank = 0;
  int latent_rank = 0;
  int plain_dim = 0;  // of a query or key head, before its rotated dimensions
  int value_dim = 0;
  int index_heads = 0;  // 0 without an indexer
  int index_keep = 0;
  float epsilon = 0;
  float scale = 1;
  Storage storage;
  const char* norm_dtype = "BF16";
};

// DeepSeek-V3's attention. The cache holds one latent and one rotated key for each token. The heads' keys and values
// are never made: their matrices are applied to the queries, and to the mixed latents, instead.
// V3.2 adds an indexer, which chooses the tokens that each token sees.
// A rank has some of the heads, and replicates the latents, their cache and the indexer.
class LatentAttention {
 public:
  LatentAttention(ModelParts& parts, const std::string& prefix, const LatentAttentionSpec& spec, Rotation rotation);

  void forward(const Pass& pass, Rows x, Rows out) const;

 private:
  struct Indexer {
    const Matrix& query_up;
    DeviceArray<const float> key_norm;
    DeviceArray<const float> key_bias;
    const PagedCache& keys;
    HeadRounding rounding;
    Activation queries;
    Activation selected;
  };

  void declare_head_matrices(DenseWeights& weights, const std::string& prefix);
  // `inputs` is the indexer's key, then its head weights.
  void select(const Pass& pass, const Indexer& indexer, Rows query_latent, Rows inputs, Attention& attention) const;

  LatentAttentionSpec spec_;
  Share heads_;
  Rotation rotation_;
  Linear down_;                       // the query's latent, the latent, the rotated key, then the indexer's inputs
  const Matrix* query_up_ = nullptr;  // all heads' plain dimensions, then all heads' rotated ones
  const Matrix* key_up_ = nullptr;    // for each head, from its plain query to the latent
  const Matrix* value_up_ = nullptr;
  const Matrix* output_ = nullptr;
  DeviceArray<const float> query_norm_;
  DeviceArray<const float> latent_norm_;
  const PagedCache& cache_;
  std::optional<Indexer> indexer_;
  Activation latents_;
  Activation queries_;
  Activation absorbed_;  // the queries in the latent's space, and then the mixed latents
  Activation values_;
};

}  // namespace tandem
