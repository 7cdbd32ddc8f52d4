#include "layers/mla.h"

#include <cmath>

namespace tandem {
namespace {

constexpr float kIndexNormEpsilon = 1e-6F;

// Adds the range `rows` of each of `heads` to `parts`. Each head has `head_rows` rows in `whole`.
void add_head_parts(const MatrixSource& whole, int head_rows, Range heads, Range rows,
                    std::vector<MatrixSource>& parts) {
  for (int head = heads.first; head < heads.end(); ++head)
    parts.push_back(whole.part(head * head_rows + rows.first, rows.count));
}

}  // namespace

Mla::Mla(ModelParts& parts, const std::string& prefix, const MlaSpec& spec, Rotation rotation)
    : spec_(spec),
      rotation_(rotation),
      query_norm_(parts.weights.norm(prefix + "q_a_layernorm", spec.q_lora_rank, spec.norm_dtype)),
      latent_norm_(parts.weights.norm(prefix + "kv_a_layernorm", spec.kv_lora_rank, spec.norm_dtype)),
      cache_(parts.state.declare_cache(spec.kv_lora_rank + rotation.dimensions(), 1, spec.kv_lora_rank)) {
  DenseWeights& weights = parts.weights;
  const MatrixSource output =
      weights.find({prefix + "o_proj", spec.hidden, kDummyAttentionGain}, spec.heads * spec.value_dim, spec.storage);
  heads_ = range_for(parts.shard, spec.heads, fewest_to_fill(spec.value_dim, group_columns(output.format)));
  output_ = &weights.matrix(output.column_part(heads_.range.times(spec.value_dim)));
  absorbed_ = parts.workspace.declare("attended", heads_.range.count * spec.kv_lora_rank);
  values_ = parts.workspace.declare("projected", output_->columns);
  declare_head_matrices(weights, prefix);
  std::vector down{weights.find({prefix + "q_a_proj", spec.q_lora_rank}, spec.hidden, spec.storage),
                   weights.find({prefix + "kv_a_proj_with_mqa", cache_.width}, spec.hidden, spec.storage)};
  const bool sparse = spec.index_keep > 0;
  if (sparse) {
    selected_ = spec.shares_selection ? parts.workspace.declare_carried("selected", spec.index_keep)
                                      : parts.workspace.declare("selected", spec.index_keep);
  }
  if (sparse && !spec.reuses_selection) declare_indexer(parts, prefix + "indexer.", down);
  // Dense attention is cheapest over expanded keys and values. Tokens that select their own cannot share those.
  const int columns = rotation.dimensions() + (sparse ? 2 * spec.kv_lora_rank : spec.plain_dim + spec.value_dim);
  if (!heads_.idle) {
    parts.attention_costs.push_back({2.0 * heads_.range.count * columns, cache_.entry_bytes(), 1,
                                     sparse ? spec.index_keep << spec.index_block_shift : INT_MAX});
    if (indexer_)
      parts.attention_costs.push_back(
          {2.0 * spec.index_heads * kIndexHeadDim, indexer_->keys.entry_bytes(), indexer_->keys.ratio});
  }
  down_ = weights.linear(down);
  latents_ = parts.workspace.declare("latents", down_.rows());
  queries_ = parts.workspace.declare("projected", query_up_->rows);
}

void Mla::declare_indexer(ModelParts& parts, const std::string& prefix, std::vector<MatrixSource>& down) {
  using Fill = TensorSpec::Fill;
  DenseWeights& weights = parts.weights;
  const int ratio = 1 << spec_.index_block_shift;
  const bool in_fp8 = parts.state.uses_fp8() && ratio == 1;
  const int query_width = spec_.index_heads * kIndexHeadDim;
  indexer_.emplace(
      Indexer{weights.matrix({prefix + "wq_b", query_width}, spec_.q_lora_rank, rarely_quantized()),
              weights.norm(prefix + "k_norm", kIndexHeadDim, spec_.norm_dtype),
              weights.floats({prefix + "k_norm.bias", spec_.norm_dtype, {kIndexHeadDim}, Fill::kCentred, 0.1F}),
              parts.state.declare_cache(kIndexHeadDim, ratio, in_fp8 ? kIndexHeadDim : 0),
              in_fp8 ? HeadRounding::kHadamardFp8 : HeadRounding::kNone,
              // Borrowed: attention writes it only after the top-k.
              parts.workspace.declare("attended", query_width)});
  down.push_back(weights.find({prefix + "wk", kIndexHeadDim}, spec_.hidden, rarely_quantized()));
  if (ratio > 1) {
    const TensorSpec gates{prefix + "index_kpool_compress_gate",
                           "BF16",
                           {kIndexHeadDim, spec_.hidden},
                           Fill::kCentred,
                           1 / std::sqrt(static_cast<float>(spec_.hidden))};
    down.push_back(whole_tensor(weights.checkpoint(), find_present(weights.checkpoint(), gates)));
    require_shape(*down.back().tensor, gates.shape);
    const TensorSpec bias{prefix + "index_kpool_compress_ape", "BF16", {ratio, kIndexHeadDim}, Fill::kCentred, 0.1F};
    indexer_->pooling =
        Compressor(parts, {.ratio = ratio, .width = kIndexHeadDim}, weights.floats(bias), "pooled keys");
  }
  down.push_back(weights.find({prefix + "weights_proj", spec_.index_heads}, spec_.hidden, {}));
}

void Mla::declare_head_matrices(DenseWeights& weights, const std::string& prefix) {
  const int heads = spec_.heads;
  const Range own = heads_.range;
  const int plain = spec_.plain_dim;
  const int rotated = rotation_.dimensions();
  std::vector<MatrixSource> keys;
  std::vector<MatrixSource> values;
  std::vector<int> starts(
      own.count);  // the plain dimension that comes first in each head's keys, and so in its queries
  Checkpoint& checkpoint = weights.checkpoint();
  if (checkpoint.contains(prefix + "k_b_proj.weight")) {  // GGUF has kv_b_proj already split and transposed
    keys = {find_stacked_matrices(checkpoint, prefix + "k_b_proj", heads, spec_.kv_lora_rank, plain)
                .part(own.times(spec_.kv_lora_rank))};
    values = {find_stacked_matrices(checkpoint, prefix + "v_b_proj", heads, spec_.value_dim, spec_.kv_lora_rank)
                  .part(own.times(spec_.value_dim))};
  } else {
    const MatrixSource both =
        weights.find({prefix + "kv_b_proj", heads * (plain + spec_.value_dim)}, spec_.kv_lora_rank, rarely_quantized());
    add_head_parts(both, plain + spec_.value_dim, own, {0, plain}, keys);
    add_head_parts(both, plain + spec_.value_dim, own, {plain, spec_.value_dim}, values);
    starts = transpose_each(keys);
  }
  key_up_ = &weights.stack(keys);
  value_up_ = &weights.stack(values);

  const MatrixSource by_head =
      weights.find({prefix + "q_b_proj", heads * (plain + rotated)}, spec_.q_lora_rank, spec_.storage);
  std::vector<MatrixSource> queries;
  for (int head = own.first; head < own.end(); ++head) {
    const int start = starts[head - own.first];
    queries.push_back(by_head.part(head * (plain + rotated) + start, plain - start));
    if (start > 0) queries.push_back(by_head.part(head * (plain + rotated), start));
  }
  add_head_parts(by_head, plain + rotated, own, {plain, rotated}, queries);
  query_up_ = &weights.stack(queries);
}

void Mla::select(const Pass& pass, const Indexer& indexer, const LinearInput& query_latent, Rows inputs) const {
  Backend& backend = pass.backend;
  Rope rope = rotation_.at_start();
  rope.adjacent = spec_.index_adjacent_pairs;
  TransformedHeads keys{{.head_dim = kIndexHeadDim,
                         .normalize = true,
                         .norm_weight = indexer.key_norm.get(),
                         .epsilon = kIndexNormEpsilon,
                         .rope = rope,
                         .rounding = indexer.rounding,
                         .cache = indexer.keys,
                         .norm_bias = indexer.key_bias.get()},
                        inputs.columns(0, kIndexHeadDim)};
  if (indexer.pooling) {  // it takes the normalised keys, and its result goes to the cache
    keys.transform.cache = {};
    backend.transform_heads(pass.step, {keys});
    keys = {{.head_dim = kIndexHeadDim, .cache = indexer.keys}, indexer.pooling->pool(pass, inputs)};
    indexer.pooling->remember(pass, inputs);
  }
  if (!is_sparse(pass.step)) return backend.transform_heads(pass.step, {keys});
  const Rows queries = indexer.queries(pass.step);
  backend.linear(indexer.query_up, query_latent, queries);
  const TransformedHeads rotated{{.head_dim = kIndexHeadDim, .rope = rope, .rounding = indexer.rounding}, queries};
  rope.pairs > 0 ? backend.transform_heads(pass.step, {keys, rotated}) : backend.transform_heads(pass.step, {keys});
  // The published scores have a further positive factor, which cannot change their order.
  auto* selected = selected_.as<int32_t>();
  backend.indexer_top_k(pass.step, {queries, inputs.columns(inputs.width - spec_.index_heads, spec_.index_heads),
                                    indexer.keys, spec_.index_keep, selected});
}

void Mla::forward(const Pass& pass, Rows x, Rows out) const {
  Backend& backend = pass.backend;
  if (heads_.idle) return backend.clear(out);
  const Step& step = pass.step;
  const int heads = heads_.range.count;
  const int rank = spec_.kv_lora_rank;
  const int rotated = rotation_.dimensions();
  const Rows latents = latents_(step);
  const auto query_latent =
      LinearInput::normalized(latents.columns(0, spec_.q_lora_rank), query_norm_.get(), spec_.epsilon);
  const Rows queries = queries_(step);
  const Rows plain_queries = queries.columns(0, heads * spec_.plain_dim);
  const Rows rotated_queries = queries.columns(plain_queries.width, heads * rotated);
  down_(backend, x, latents);
  pass.mark(Branch::kFirst);
  backend.linear(*query_up_, query_latent, queries);
  const TransformedHeads latent{{.head_dim = rank,
                                 .normalize = true,
                                 .norm_weight = latent_norm_.get(),
                                 .epsilon = spec_.epsilon,
                                 .cache = cache_},
                                latents.columns(spec_.q_lora_rank, rank)};
  if (rotated == 0) {
    backend.transform_heads(step, {latent});
  } else {
    backend.transform_heads(
        step, {{{.head_dim = rotated, .rope = rotation_.at_start()}, rotated_queries},
               latent,
               {{.head_dim = rotated, .rope = rotation_.at_start(), .cache = cache_, .cache_column = rank},
                latents.columns(spec_.q_lora_rank + rank, rotated)}});
  }

  Attention attention{.heads = heads,
                      .kv_heads = 1,
                      .head_dim = rank,
                      .scale = spec_.scale,
                      .entries = cache_,
                      .positional_dim = rotated,
                      .positional_queries = rotated_queries};
  if (indexer_) {
    const int first = spec_.q_lora_rank + cache_.width;
    const Rows inputs = latents.columns(first, latents.width - first);
    pass.fork_and_join(Branch::kFirst, [&, &indexer = *indexer_] { select(pass, indexer, query_latent, inputs); });
  }
  if (is_sparse(step)) {
    attention.selected = selected_.as<int32_t>();
    attention.max_selected = spec_.index_keep;
    attention.block_shift = spec_.index_block_shift;
  }
  backend.attend_mla(step, attention, {*key_up_, *value_up_, absorbed_(step)}, plain_queries, values_(step));
  backend.linear(*output_, values_(step), out);
}

}  // namespace tandem
