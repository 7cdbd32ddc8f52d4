#pragma once

#include <optional>
#include <string>

#include "layers/compressor.h"
#include "layers/rope.h"

namespace tandem {

// In V4's layers with this ratio, each entry also covers the block before it, and an indexer picks the entries.
inline constexpr int kIndexedRatio = 4;

struct CompressedEntriesSpec {
  int ratio = 0;  // tokens per entry; 0 for a layer without entries
  int index_heads = 0;
  int index_keep = 0;  // 0 if every entry is attended to
  // The rest is V4.1's, whose layers share entries and selections.
  bool shared = false;
  bool makes_entries = true;  // or it reads the latest layer's that does
  bool selects = true;        // likewise
  Candidates candidates;      // without their pointer; none if `keep` is 0
};

// Of the latest layer that makes entries.
struct EntryCaches {
  const PagedCache* entries = nullptr;
  const PagedCache* index_keys = nullptr;
};

// What a layer of DeepSeek-V4 or V4.1 attends to beyond its window: an entry for each block of tokens, kept in pages,
// and perhaps an indexer's selection among them. Every rank does all of it.
class CompressedEntries {
 public:
  // What it needs to know of the attention that it serves.
  struct Layer {
    int hidden = 0;
    int head_dim = 0;
    int q_lora_rank = 0;
    float epsilon = 0;
    Storage storage;
  };

  CompressedEntries(ModelParts& parts, const std::string& prefix, const CompressedEntriesSpec& spec, const Layer& layer,
                    Rotation rotation, EntryCaches& latest);

  // What it costs a rank whose heads spend `operations` on each entry.
  [[nodiscard]] std::vector<AttentionCost> costs(double operations) const;

  // Makes entries of the blocks that this step completes, selects, and puts both in `attention`. In a short step, that
  // runs on the two branches that are marked after `x` and after `query_latent`.
  void prepare(const Pass& pass, Rows x, const LinearInput& query_latent, Attention& attention) const;
  // At any time after that.
  void remember(const Pass& pass) const;

 private:
  void declare_own(ModelParts& parts, const std::string& prefix, std::vector<DenseWeights::Part>& inputs);
  void declare_shared(ModelParts& parts, const std::string& prefix, std::vector<DenseWeights::Part>& inputs);
  [[nodiscard]] HeadTransform into_cache(const PagedCache& cache, const DeviceArray<const float>& norm,
                                         HeadRounding rounding) const;
  [[nodiscard]] HeadRounding index_rounding() const {
    return spec_.shared ? HeadRounding::kMxfp4 : HeadRounding::kHadamardFp4;
  }
  [[nodiscard]] Rows key_inputs(Rows inputs) const { return inputs.columns(key_column_, inputs.width - key_column_); }
  void make_entries(const Pass& pass, Rows inputs) const;
  void select(const Pass& pass, const LinearInput& query_latent) const;

  CompressedEntriesSpec spec_;
  Layer layer_;
  Rotation rotation_;
  EntryCaches caches_;
  Linear projections_;                    // for the entries, for V4's index keys, and the indexer's head weights
  std::optional<Compressor> compressor_;  // none with a ratio of 1
  DeviceArray<const float> entry_norm_;
  // V4 pools its index keys like its entries, and V4.1 projects them from those.
  std::optional<Compressor> key_compressor_;
  int key_column_ = 0;  // of its inputs
  const Matrix* key_projection_ = nullptr;
  DeviceArray<const float> key_norm_;
  const Matrix* index_query_up_ = nullptr;
  Activation inputs_;
  Activation projected_keys_;
  Activation index_queries_;
  Activation selected_;
  Activation candidates_;
};

}  // namespace tandem
