#include "layers/grouped_attention.h"

namespace tandem {

GroupedAttention::GroupedAttention(ModelParts& parts, const std::string& prefix, const GroupedAttentionSpec& spec,
                                   Rotation rotation)
    : spec_(spec),
      rotation_(rotation),
      qkv_(parts.weights.matrix({{prefix + "q_proj", spec.heads * spec.head_dim},
                                 {prefix + "k_proj", spec.kv_heads * spec.head_dim},
                                 {prefix + "v_proj", spec.kv_heads * spec.head_dim}},
                                spec.hidden, spec.storage)),
      output_(parts.weights.matrix({{prefix + "o_proj", spec.hidden, kDummyAttentionGain}}, spec.heads * spec.head_dim,
                                   spec.storage)),
      cache_(parts.state.declare_cache(2 * spec.kv_heads * spec.head_dim, 1)),
      projected_(parts.workspace.declare("projected", qkv_.rows)),
      attended_(parts.workspace.declare("attended", output_.columns)) {
  if (spec.norm == QueryKeyNorm::kNone) return;
  const bool per_head = spec.norm == QueryKeyNorm::kPerHead;
  query_norm_ = parts.weights.norm(prefix + "q_norm", spec.head_dim * (per_head ? 1 : spec.heads));
  key_norm_ = parts.weights.norm(prefix + "k_norm", spec.head_dim * (per_head ? 1 : spec.kv_heads));
}

void GroupedAttention::forward(const Pass& pass, Rows x, Rows out) const {
  Backend& backend = pass.backend;
  const int kv_width = spec_.kv_heads * spec_.head_dim;
  const Rows projected = projected_(pass.step);
  const Rows queries = projected.columns(0, output_.columns);
  const Rows keys = projected.columns(queries.width, kv_width);
  const Rows values = projected.columns(queries.width + kv_width, kv_width);
  backend.linear(qkv_, x, projected);

  const auto prepare = [&](Rows heads, const float* norm_weight, const PagedCache& cache) {
    if (spec_.norm == QueryKeyNorm::kAcrossHeads) backend.rms_norm(heads, norm_weight, spec_.epsilon, heads);
    backend.transform_heads(pass.step,
                            {.head_dim = spec_.head_dim,
                             .normalize = spec_.norm == QueryKeyNorm::kPerHead,
                             .norm_weight = norm_weight,
                             .epsilon = spec_.epsilon,
                             .rope = rotation_.of_head(spec_.head_dim),
                             .cache = cache},
                            heads);
  };
  prepare(queries, query_norm_.get(), {});
  prepare(keys, key_norm_.get(), cache_);
  backend.transform_heads(pass.step, {.head_dim = spec_.head_dim, .cache = cache_, .cache_column = kv_width}, values);

  const Rows attended = attended_(pass.step);
  backend.attend(pass.step,
                 {.heads = spec_.heads,
                  .kv_heads = spec_.kv_heads,
                  .head_dim = spec_.head_dim,
                  .value_column = kv_width,
                  .scale = spec_.scale,
                  .entries = cache_},
                 queries, attended);
  backend.linear(output_, attended, out);
}

}  // namespace tandem
