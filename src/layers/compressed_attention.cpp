#include "layers/compressed_attention.h"

#include <cmath>

namespace tandem {

using Fill = TensorSpec::Fill;

Compressor::Compressor(ModelParts& parts, const std::string& prefix, const CompressedAttentionSpec& spec, int width,
                       HeadRounding rounding, int rounded_width)
    : prefix_(prefix),
      shape_{.ratio = spec.ratio, .width = width, .overlap = spec.ratio == kIndexedRatio},
      rounding_(rounding),
      epsilon_(spec.epsilon),
      position_bias_(
          parts.weights.floats({prefix + "ape", "F32", {spec.ratio, shape_.channels()}, Fill::kCentred, 0.1F})),
      norm_(parts.weights.norm(prefix + "norm", width)),
      pending_(parts.state.declare_ring(shape_.members(), input_width() * sizeof(float), shape_.overlap)),
      cache_(parts.state.declare_cache(width, spec.ratio, rounded_width)),
      pooled_(parts.workspace.declare(rounding == HeadRounding::kHadamardFp4 ? "pooled keys" : "pooled", width)) {}

std::vector<DenseWeights::Part> Compressor::projections() const {
  return {{prefix_ + "wkv", shape_.channels()}, {prefix_ + "wgate", shape_.channels()}};
}

TransformedHeads Compressor::pool(const Pass& pass, const Rotation& rotation, Rows projected) const {
  Compression compression = shape_;
  compression.position_bias = position_bias_.get();
  compression.projections = pending_.with_fresh(projected.data, projected.stride);
  pass.backend.compress(pass.step, compression, pooled_(pass.step));
  return {{.head_dim = shape_.width,
           .normalize = true,
           .norm_weight = norm_.get(),
           .epsilon = epsilon_,
           .rope = rotation.of_head(shape_.width),
           .rounding = rounding_,
           .cache = cache_},
          pooled_(pass.step)};
}

void Compressor::remember(const Pass& pass, Rows projected) const {
  pass.backend.remember(pass.step, pending_.with_fresh(projected.data, projected.stride));
}

CompressedAttention::CompressedAttention(ModelParts& parts, const std::string& prefix,
                                         const CompressedAttentionSpec& spec, Rotation rotation)
    : spec_(spec),
      rotation_(rotation),
      down_(parts.weights.linear({{prefix + "wq_a", spec.q_lora_rank}, {prefix + "wkv", spec.head_dim}}, spec.hidden,
                                 spec.storage)),
      query_norm_(parts.weights.norm(prefix + "q_norm", spec.q_lora_rank)),
      key_norm_(parts.weights.norm(prefix + "kv_norm", spec.head_dim)),
      window_(parts.state.declare_ring(spec.window, spec.head_dim * sizeof(Bf16), /*spans_pages=*/true)),
      latents_(parts.workspace.declare("latents", down_.rows())),
      fresh_keys_(parts.workspace.declare("fresh keys", spec.head_dim / 2)) {
  declare_heads(parts, prefix);
  const auto add_cost = [&](const AttentionCost& cost) {
    if (!own_.idle) parts.attention_costs.push_back(cost);
  };
  const double operations = 4.0 * own_.heads.count * spec.head_dim;
  add_cost({operations, window_.row_bytes, 1, spec.window, true});
  if (spec.ratio == 0) return;
  compressor_.emplace(parts, prefix + "compressor.", spec, spec.head_dim, HeadRounding::kFp8BeforeRope,
                      spec.head_dim - rotation.dimensions());
  std::vector<DenseWeights::Part> projections = compressor_->projections();
  index_column_ = compressor_->input_width();
  if (spec.ratio == kIndexedRatio) {
    const int query_width = spec.index_heads * kIndexHeadDim;
    indexer_.emplace(
        Indexer{Compressor(parts, prefix + "indexer.compressor.", spec, kIndexHeadDim, HeadRounding::kHadamardFp4,
                           kIndexHeadDim),
                parts.weights.matrix({prefix + "indexer.wq_b", query_width}, spec.q_lora_rank, spec.storage),
                parts.workspace.declare("attended", query_width),  // borrowed: attention writes it only after the top-k
                parts.workspace.declare("selected", spec.index_keep)});
    for (const auto& part : indexer_->compressor.projections()) projections.push_back(part);
    projections.push_back({prefix + "indexer.weights_proj", spec.index_heads});
    add_cost({2.0 * query_width, indexer_->compressor.cache().entry_bytes(), spec.ratio});
  }
  add_cost({operations, compressor_->cache().entry_bytes(), spec.ratio, indexer_ ? spec.index_keep : INT_MAX});
  Storage unquantized = spec.storage;
  unquantized.format = Format::kBf16;
  entry_projections_ = parts.weights.linear(projections, spec.hidden, unquantized);
  entry_inputs_ = parts.workspace.declare("entry inputs", entry_projections_.rows());
}

void CompressedAttention::declare_heads(ModelParts& parts, const std::string& prefix) {
  DenseWeights& weights = parts.weights;
  const int dim = spec_.head_dim;
  const int rank = spec_.o_lora_rank;
  const int group_heads = spec_.heads / spec_.output_groups;
  const MatrixSource query_up = weights.find({prefix + "wq_b", spec_.heads * dim}, spec_.q_lora_rank, spec_.storage);
  const MatrixSource down =
      weights.find({prefix + "wo_a", spec_.output_groups * rank}, group_heads * dim, spec_.storage);
  const MatrixSource up = weights.find({prefix + "wo_b", spec_.hidden, kDummyAttentionGain}, down.rows, spec_.storage);
  parts.state.note_fp8_rounding();
  own_ = range_for(parts.shard,
                   HeadGroups{spec_.output_groups, group_heads, fewest_to_fill(dim, group_columns(down.format)),
                              fewest_to_fill(rank, group_columns(up.format))});
  // wo_a and wo_b have no activation between them, so ranks can divide a group's heads and add up their outputs.
  const Range in_group{own_.heads.first % group_heads, std::min(own_.heads.count, group_heads)};
  query_up_ = &weights.matrix(query_up.part(own_.heads.times(dim)));
  output_down_ = &weights.matrix(down.part(own_.groups.times(rank)).column_part(in_group.times(dim)));
  output_up_ = &weights.matrix(up.column_part(own_.groups.times(rank)));
  sinks_ = weights.floats({prefix + "attn_sink", "F32", {spec_.heads}}).from(own_.heads.first);
  queries_ = parts.workspace.declare("projected", query_up_->rows);
  attended_ = parts.workspace.declare("attended", query_up_->rows);
  output_latent_ = parts.workspace.declare("output latent", output_down_->rows);
}

void CompressedAttention::compress(const Pass& pass, const Compressor& compressor, Rows x) const {
  const Rows inputs = entry_inputs_(pass.step);
  entry_projections_(pass.backend, x, inputs);
  const TransformedHeads entries = compressor.pool(pass, rotation_, inputs);
  if (!indexer_) return pass.backend.transform_heads(pass.step, {entries});
  const Compressor& keys = indexer_->compressor;
  pass.backend.transform_heads(
      pass.step, {entries, keys.pool(pass, rotation_, inputs.columns(index_column_, keys.input_width()))});
}

void CompressedAttention::select(const Pass& pass, const Indexer& indexer, const LinearInput& query_latent) const {
  Backend& backend = pass.backend;
  const Rows queries = indexer.queries(pass.step);
  const Rows inputs = entry_inputs_(pass.step);
  backend.linear(indexer.query_up, query_latent, queries);
  backend.transform_heads(
      pass.step,
      {{{.head_dim = kIndexHeadDim, .rope = rotation_.of_head(kIndexHeadDim), .rounding = HeadRounding::kHadamardFp4},
        queries}});
  backend.join(Branch::kFirst);
  // The published scores have a further positive factor, which cannot change their order.
  backend.indexer_top_k(pass.step, {queries, inputs.columns(inputs.width - spec_.index_heads, spec_.index_heads),
                                    indexer.compressor.cache(), spec_.index_keep, indexer.selected.as<int32_t>()});
}

void CompressedAttention::remember(const Pass& pass, const RecentRows& window) const {
  pass.backend.remember(pass.step, window);
  if (!compressor_) return;
  const Rows inputs = entry_inputs_(pass.step);
  compressor_->remember(pass, inputs);
  if (indexer_) indexer_->compressor.remember(pass, inputs.columns(index_column_, indexer_->compressor.input_width()));
}

// The queries are the main chain. The entries are made on one branch beside it, and selected on another.
void CompressedAttention::forward(const Pass& pass, Rows x, Rows out) const {
  Backend& backend = pass.backend;
  if (own_.idle) return backend.clear(out);
  const Step& step = pass.step;
  const int dim = spec_.head_dim;
  const Rope rope = rotation_.of_head(dim);
  Attention attention{.heads = own_.heads.count,
                      .kv_heads = 1,
                      .head_dim = dim,
                      .scale = 1 / std::sqrt(static_cast<float>(dim)),
                      .sinks = sinks_.get(),
                      .window = window_.with_fresh(fresh_keys_.as<Bf16>(), dim),
                      .output_rope = rope};
  // The values are the rotated keys. Rotating the output back by the query's position leaves relative positions.
  attention.output_rope.direction = -1;

  const Rows latents = latents_(step);
  const auto query_latent =
      LinearInput::normalized(latents.columns(0, spec_.q_lora_rank), query_norm_.get(), spec_.epsilon);
  const Rows queries = queries_(step);
  pass.mark(Branch::kFirst);
  down_(backend, x, latents);
  pass.mark(Branch::kSecond);
  backend.linear(*query_up_, query_latent, queries);
  backend.transform_heads(step,
                          {{{.head_dim = dim, .normalize = true, .epsilon = spec_.epsilon, .rope = rope}, queries},
                           {{.head_dim = dim,
                             .normalize = true,
                             .norm_weight = key_norm_.get(),
                             .epsilon = spec_.epsilon,
                             .rope = rope,
                             .rounding = HeadRounding::kFp8BeforeRope,
                             .copy = fresh_keys_.as<Bf16>()},
                            latents.columns(spec_.q_lora_rank, dim)}});
  if (compressor_) {
    attention.entries = compressor_->cache();
    pass.fork(Branch::kFirst, [&, &compressor = *compressor_] { compress(pass, compressor, x); });
  }
  if (indexer_ && attention.entries.entries_at(step.position_limit - 1) > spec_.index_keep) {
    attention.selected = indexer_->selected.as<int32_t>();
    attention.max_selected = spec_.index_keep;
    pass.fork_and_join(Branch::kSecond, [&, &indexer = *indexer_] { select(pass, indexer, query_latent); });
  }
  backend.join(Branch::kFirst);

  const Rows attended = attended_(step);
  backend.attend(step, attention, queries, attended);
  pass.mark(Branch::kFirst);
  backend.linear(*output_down_, attended, output_latent_(step));
  backend.linear(*output_up_, output_latent_(step), out);
  pass.fork_and_join(Branch::kFirst, [&] { remember(pass, attention.window); });
}

}  // namespace tandem
