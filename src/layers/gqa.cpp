#include "layers/gqa.h"

#include <array>

#include "base/error.h"

namespace tandem {
namespace {

// The query, key and value projections. llama.cpp's converter can fuse them, in that order, into one matrix.
std::vector<MatrixSource> find_projections(DenseWeights& weights, const std::string& prefix, const GqaSpec& spec) {
  const int queries = spec.heads * spec.head_dim * (spec.gated ? 2 : 1);
  const int keys = spec.kv_heads * spec.head_dim;
  return weights.find_each({{prefix + "q_proj", queries}, {prefix + "k_proj", keys}, {prefix + "v_proj", keys}},
                           prefix + "qkv_proj", spec.hidden, spec.storage);
}

// Their biases, which may be fused whether or not the matrices are.
std::array<DeviceArray<const float>, 3> declare_biases(DenseWeights& weights, const std::string& prefix,
                                                       const GqaSpec& spec) {
  const int queries = spec.heads * spec.head_dim;
  const int keys = spec.kv_heads * spec.head_dim;
  const auto bias = [&](const char* module, int width) {
    return weights.floats({prefix + module + ".bias", "BF16", {width}, TensorSpec::Fill::kCentred, 0.1F});
  };
  if (!weights.checkpoint().contains(prefix + "qkv_proj.bias"))
    return {bias("q_proj", queries), bias("k_proj", keys), bias("v_proj", keys)};
  const DeviceArray<const float> fused = bias("qkv_proj", queries + 2 * keys);
  return {fused, fused.from(queries), fused.from(queries + keys)};
}

// A rank's rows of those matrices, in the order of Gqa::projected_.
std::vector<MatrixSource> own_projections(const std::vector<MatrixSource>& qkv, const GqaSpec& spec,
                                          const RankHeads& own) {
  const int dim = spec.head_dim;
  const Range keys = own.groups.times(dim);
  if (!spec.gated) return {qkv[0].part(own.heads.times(dim)), qkv[1].part(keys), qkv[2].part(keys)};
  std::vector<MatrixSource> rows;
  const auto add_each_head = [&](int offset) {
    for (int head = own.heads.first; head < own.heads.end(); ++head)
      rows.push_back(qkv[0].part(2 * head * dim + offset, dim));
  };
  add_each_head(0);
  rows.insert(rows.end(), {qkv[1].part(keys), qkv[2].part(keys)});
  add_each_head(dim);
  return rows;
}

}  // namespace

Gqa::Gqa(ModelParts& parts, const std::string& prefix, const GqaSpec& spec, Rotation rotation)
    : spec_(spec), rotation_(rotation) {
  DenseWeights& weights = parts.weights;
  const int dim = spec.head_dim;
  const std::vector qkv = find_projections(weights, prefix, spec);
  const MatrixSource output =
      weights.find({prefix + "o_proj", spec.hidden, kDummyAttentionGain}, spec.heads * dim, spec.storage);
  own_ = range_for(parts.shard, HeadGroups{spec.kv_heads, spec.heads / spec.kv_heads,
                                           fewest_to_fill(dim, group_columns(output.format))});
  const Range queries = own_.heads.times(dim);
  const Range keys = own_.groups.times(dim);
  qkv_ = weights.linear(own_projections(qkv, spec, own_));
  output_ = &weights.matrix(output.column_part(queries));
  cache_ = &parts.state.declare_cache(2 * keys.count, 1, 2 * keys.count);
  if (spec.indexer.heads > 0)
    indexer_.emplace(parts, prefix + "indexer.", spec.indexer, spec.hidden, spec.epsilon, rotation);
  if (!own_.idle) {
    const int most_keys = indexer_ ? spec.indexer.keep << spec.indexer.block_shift : INT_MAX;
    parts.attention_costs.push_back({4.0 * queries.count, cache_->entry_bytes(), 1, most_keys});
    if (indexer_) parts.attention_costs.push_back(indexer_->cost());
  }
  projected_ = parts.workspace.declare("projected", qkv_.rows());
  attended_ = parts.workspace.declare("attended", queries.count);
  if (parts.state.uses_fp8() && spec.head_dim % kCacheScaleRun != 0) {
    fail("an FP8 --kv-cache-dtype needs heads that are multiples of {} wide, and these are {}; leave the flag out",
         kCacheScaleRun, spec.head_dim);
  }
  if (spec.biases) {
    const std::array biases = declare_biases(weights, prefix, spec);
    query_bias_ = biases[0].from(queries.first);
    key_bias_ = biases[1].from(keys.first);
    value_bias_ = biases[2].from(keys.first);
  }
  if (spec.norm == QueryKeyNorm::kPerHead) {
    query_norm_ = weights.norm(prefix + "q_norm", dim);
    key_norm_ = weights.norm(prefix + "k_norm", dim);
  } else if (spec.norm == QueryKeyNorm::kAcrossHeads) {
    query_norm_ = weights.norm(prefix + "q_norm", spec.heads * dim).from(queries.first);
    key_norm_ = weights.norm(prefix + "k_norm", spec.kv_heads * dim).from(keys.first);
    mean_squares_ = parts.workspace.declare("mean squares", 2);
  }
}

Rows Gqa::measure_across_heads(const Pass& pass, Rows queries, Rows keys) const {
  Backend& backend = pass.backend;
  // Of the ranks that replicate a key head, the one with its first query head counts it.
  const bool counts_keys = !own_.idle && own_.heads.first % (spec_.heads / spec_.kv_heads) == 0;
  const Rows means = mean_squares_(pass.step);
  if (!counts_keys) backend.clear(means);
  if (!own_.idle) backend.mean_squares(queries, spec_.heads * spec_.head_dim, means.columns(0, 1));
  if (counts_keys) backend.mean_squares(keys, spec_.kv_heads * spec_.head_dim, means.columns(1, 1));
  pass.sum_over_ranks(means);
  return means;
}

void Gqa::forward(const Pass& pass, Rows x, Rows out) const {
  Backend& backend = pass.backend;
  const int kv_width = own_.groups.count * spec_.head_dim;
  const Rows projected = projected_(pass.step);
  const Rows queries = projected.columns(0, output_->columns);
  const Rows keys = projected.columns(queries.width, kv_width);
  const Rows values = projected.columns(queries.width + kv_width, kv_width);
  if (indexer_) pass.mark(Branch::kFirst);
  qkv_(backend, x, projected);
  const bool across_heads = spec_.norm == QueryKeyNorm::kAcrossHeads;
  const Rows means = across_heads ? measure_across_heads(pass, queries, keys) : Rows{};
  if (own_.idle) return backend.clear(out);

  const auto rotated = [&](const float* bias, const float* norm_weight, int mean_column, const PagedCache& cache) {
    return HeadTransform{.head_dim = spec_.head_dim,
                         .normalize = spec_.norm != QueryKeyNorm::kNone,
                         .norm_weight = norm_weight,
                         .epsilon = spec_.epsilon,
                         .rope = rotation_.at_start(),
                         .cache = cache,
                         .bias = bias,
                         .mean_squares = across_heads ? means.columns(mean_column, 1) : Rows{}};
  };
  backend.transform_heads(
      pass.step,
      {{rotated(query_bias_.get(), query_norm_.get(), 0, {}), queries},
       {rotated(key_bias_.get(), key_norm_.get(), 1, *cache_), keys},
       {{.head_dim = spec_.head_dim, .cache = *cache_, .cache_column = kv_width, .bias = value_bias_.get()}, values}});

  Attention attention{.heads = own_.heads.count,
                      .kv_heads = own_.groups.count,
                      .head_dim = spec_.head_dim,
                      .value_column = kv_width,
                      .scale = spec_.scale,
                      .entries = *cache_};
  if (indexer_) pass.fork_and_join(Branch::kFirst, [&, &indexer = *indexer_] { indexer.select(pass, x, attention); });
  const Rows attended = attended_(pass.step);
  backend.attend(pass.step, attention, queries, attended);
  const Rows gates = projected.columns(queries.width + 2 * kv_width, queries.width);
  backend.linear(*output_, spec_.gated ? LinearInput::gated(attended, gates) : attended, out);
}

}  // namespace tandem
