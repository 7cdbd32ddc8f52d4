#include "layers/compressed_attention.h"

#include <cmath>

namespace tandem {

CompressedAttention::CompressedAttention(ModelParts& parts, const std::string& prefix,
                                         const CompressedAttentionSpec& spec, Rotation rotation, EntryCaches& latest)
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
  if (spec.entries.ratio > 0) {
    const CompressedEntries::Layer layer{spec.hidden, spec.head_dim, spec.q_lora_rank, spec.epsilon, spec.storage};
    entries_.emplace(parts, prefix, spec.entries, layer, rotation, latest);
  }
  if (own_.idle) return;
  const double operations = 4.0 * own_.heads.count * spec.head_dim;
  parts.attention_costs.push_back({operations, window_.row_bytes, 1, spec.window, true});
  if (entries_) std::ranges::copy(entries_->costs(operations), std::back_inserter(parts.attention_costs));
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

TransformedHeads CompressedAttention::keys_in(Rows latents) const {
  return {{.head_dim = spec_.head_dim,
           .normalize = true,
           .norm_weight = key_norm_.get(),
           .epsilon = spec_.epsilon,
           .rope = rotation_.of_head(spec_.head_dim),
           .rounding = spec_.window_rounding,
           .copy = fresh_keys_.as<Bf16>()},
          latents.columns(spec_.q_lora_rank, spec_.head_dim)};
}

void CompressedAttention::store_keys(const Pass& pass, Rows x) const {
  if (own_.idle) return;
  down_(pass.backend, x, latents_(pass.step));
  pass.backend.transform_heads(pass.step, {keys_in(latents_(pass.step))});
  pass.backend.remember(pass.step, window_.with_fresh(fresh_keys_.as<Bf16>(), spec_.head_dim));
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
  if (spec_.attends_in_blocks) {
    attention.shares_last_window = true;
    attention.window.capacity += kDraftBlock;
    attention.window.slack -= kDraftBlock;
  }

  const Rows latents = latents_(step);
  const auto query_latent =
      LinearInput::normalized(latents.columns(0, spec_.q_lora_rank), query_norm_.get(), spec_.epsilon);
  const Rows queries = queries_(step);
  pass.mark(Branch::kFirst);
  down_(backend, x, latents);
  pass.mark(Branch::kSecond);
  backend.linear(*query_up_, query_latent, queries);
  backend.transform_heads(
      step, {{{.head_dim = dim, .normalize = spec_.normalizes_heads, .epsilon = spec_.epsilon, .rope = rope}, queries},
             keys_in(latents)});
  if (entries_) entries_->prepare(pass, x, query_latent, attention);

  const Rows attended = attended_(step);
  backend.attend(step, attention, queries, attended);
  pass.mark(Branch::kFirst);
  backend.linear(*output_down_, attended, output_latent_(step));
  backend.linear(*output_up_, output_latent_(step), out);
  if (spec_.attends_in_blocks) return;
  pass.fork_and_join(Branch::kFirst, [&] {
    backend.remember(step, attention.window);
    if (entries_) entries_->remember(pass);
  });
}

}  // namespace tandem
