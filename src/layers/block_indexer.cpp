#include "layers/block_indexer.h"

namespace tandem {
namespace {

// llama.cpp's converter takes the matrix apart.
Linear index_projection(DenseWeights& weights, const std::string& prefix, int queries, int hidden) {
  if (weights.checkpoint().contains(prefix + "q_proj.weight"))
    return weights.linear({{prefix + "q_proj", queries}, {prefix + "k_proj", kIndexHeadDim}}, hidden, {});
  return weights.linear({{prefix + "index_qk_proj", queries + kIndexHeadDim}}, hidden, {});
}

}  // namespace

BlockIndexer::BlockIndexer(ModelParts& parts, const std::string& prefix, const BlockIndexerSpec& spec, int hidden,
                           float epsilon, Rotation rotation)
    : spec_(spec),
      epsilon_(epsilon),
      rotation_(rotation),
      projection_(index_projection(parts.weights, prefix, spec.heads * kIndexHeadDim, hidden)),
      query_norm_(parts.weights.norm(prefix + "q_layernorm", kIndexHeadDim)),
      key_norm_(parts.weights.norm(prefix + "k_layernorm", kIndexHeadDim)),
      compressor_(parts, {.ratio = 1 << spec.block_shift, .width = kIndexHeadDim, .gated = false}, {}, "pooled keys"),
      keys_(parts.state.declare_cache(kIndexHeadDim, 1 << spec.block_shift, 0)),
      projected_(parts.workspace.declare("index inputs", projection_.rows())),
      selected_(parts.workspace.declare("selected", spec.keep)) {}

void BlockIndexer::select(const Pass& pass, Rows x, Attention& attention) const {
  Backend& backend = pass.backend;
  const Rows projected = projected_(pass.step);
  const Rows queries = projected.columns(0, spec_.heads * kIndexHeadDim);
  const Rows keys = projected.columns(queries.width, kIndexHeadDim);
  const auto rotated = [&](const DeviceArray<const float>& norm, const PagedCache& cache) {
    return HeadTransform{.head_dim = kIndexHeadDim,
                         .normalize = true,
                         .norm_weight = norm.get(),
                         .epsilon = epsilon_,
                         .rope = rotation_.at_start(),
                         .cache = cache};
  };
  projection_(backend, x, projected);
  backend.transform_heads(
      pass.step, {{rotated(query_norm_, {}), queries}, {rotated(key_norm_, keys_), compressor_.pool(pass, keys)}});
  compressor_.remember(pass, keys);
  if (keys_.entries_at(pass.step.position_limit - 1) <= spec_.keep) return;
  backend.indexer_top_k(pass.step, {queries, {}, keys_, spec_.keep, selected_.as<int32_t>()});
  attention.selected = selected_.as<int32_t>();
  attention.max_selected = spec_.keep;
  attention.block_shift = spec_.block_shift;
}

}  // namespace tandem
