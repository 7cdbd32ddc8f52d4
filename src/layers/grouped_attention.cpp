#include "layers/grouped_attention.h"

#include "base/error.h"

namespace tandem {

GroupedAttention::GroupedAttention(ModelParts& parts, const std::string& prefix, const GroupedAttentionSpec& spec,
                                   Rotation rotation)
    : spec_(spec),
      rotation_(rotation),
      qkv_(parts.weights.linear({{prefix + "q_proj", spec.heads * spec.head_dim},
                                 {prefix + "k_proj", spec.kv_heads * spec.head_dim},
                                 {prefix + "v_proj", spec.kv_heads * spec.head_dim}},
                                spec.hidden, spec.storage)),
      output_(parts.weights.matrix({prefix + "o_proj", spec.hidden, kDummyAttentionGain}, spec.heads * spec.head_dim,
                                   spec.storage)),
      cache_(parts.state.declare_cache(2 * spec.kv_heads * spec.head_dim, 1, 2 * spec.kv_heads * spec.head_dim)),
      projected_(parts.workspace.declare("projected", qkv_.rows())),
      attended_(parts.workspace.declare("attended", output_.columns)) {
  if (parts.state.uses_fp8() && spec.head_dim % kCacheScaleRun != 0) {
    fail("an FP8 --kv-cache-dtype needs heads that are multiples of {} wide, and these are {}; leave the flag out",
         kCacheScaleRun, spec.head_dim);
  }
  if (spec.biases) {
    const auto bias = [&](const char* module, int heads) {
      return parts.weights.floats(
          {prefix + module + ".bias", "BF16", {int64_t{heads} * spec.head_dim}, TensorSpec::Fill::kCentred, 0.1F});
    };
    query_bias_ = bias("q_proj", spec.heads);
    key_bias_ = bias("k_proj", spec.kv_heads);
    value_bias_ = bias("v_proj", spec.kv_heads);
  }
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
  qkv_(backend, x, projected);

  const auto prepare = [&](Rows heads, const float* bias, const float* norm_weight, const PagedCache& cache) {
    if (spec_.norm == QueryKeyNorm::kAcrossHeads) backend.rms_norm(heads, norm_weight, spec_.epsilon, heads);
    backend.transform_heads(pass.step,
                            {.head_dim = spec_.head_dim,
                             .normalize = spec_.norm == QueryKeyNorm::kPerHead,
                             .norm_weight = norm_weight,
                             .epsilon = spec_.epsilon,
                             .rope = rotation_.at_start(),
                             .cache = cache,
                             .bias = bias},
                            heads);
  };
  prepare(queries, query_bias_.get(), query_norm_.get(), {});
  prepare(keys, key_bias_.get(), key_norm_.get(), cache_);
  backend.transform_heads(
      pass.step, {.head_dim = spec_.head_dim, .cache = cache_, .cache_column = kv_width, .bias = value_bias_.get()},
      values);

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
