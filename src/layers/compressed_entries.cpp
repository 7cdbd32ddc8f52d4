#include "layers/compressed_entries.h"

namespace tandem {

CompressedEntries::CompressedEntries(ModelParts& parts, const std::string& prefix, const CompressedEntriesSpec& spec,
                                     const Layer& layer, Rotation rotation, EntryCaches& latest)
    : spec_(spec), layer_(layer), rotation_(rotation), caches_(latest) {
  Workspace& workspace = parts.workspace;
  std::vector<DenseWeights::Part> inputs;
  if (spec.makes_entries) {
    if (spec.shared) {
      declare_shared(parts, prefix, inputs);
    } else {
      declare_own(parts, prefix, inputs);
    }
    latest = caches_;
  }
  if (spec.index_keep > 0) {
    selected_ = spec.shared ? workspace.declare_carried("selected", spec.index_keep)
                            : workspace.declare("selected", spec.index_keep);
  }
  if (spec.index_keep > 0 && spec.selects) {
    const int query_width = spec.index_heads * kIndexHeadDim;
    index_query_up_ = &parts.weights.matrix({prefix + "indexer.wq_b", query_width}, layer.q_lora_rank, layer.storage);
    inputs.push_back({prefix + "indexer.weights_proj", spec.index_heads});
    index_queries_ = workspace.declare("attended", query_width);  // borrowed: attention writes it only after the top-k
    if (spec.candidates.keep > 0) candidates_ = workspace.declare_carried("candidates", spec.candidates.keep);
  }
  Storage unquantized = layer.storage;
  unquantized.format = Format::kBf16;
  projections_ = parts.weights.linear(inputs, layer.hidden, unquantized);
  inputs_ = workspace.declare("entry inputs", projections_.rows());
}

void CompressedEntries::declare_own(ModelParts& parts, const std::string& prefix,
                                    std::vector<DenseWeights::Part>& inputs) {
  const auto compressor = [&](const std::string& own, int width, const char* pooled) {
    const Compression shape{.ratio = spec_.ratio, .width = width, .overlap = spec_.ratio == kIndexedRatio};
    inputs.insert(inputs.end(), {{own + "wkv", shape.channels()}, {own + "wgate", shape.channels()}});
    const TensorSpec bias{own + "ape", "F32", {spec_.ratio, shape.channels()}, TensorSpec::Fill::kCentred, 0.1F};
    return Compressor(parts, shape, parts.weights.floats(bias), pooled);
  };
  compressor_ = compressor(prefix + "compressor.", layer_.head_dim, "pooled");
  entry_norm_ = parts.weights.norm(prefix + "compressor.norm", layer_.head_dim);
  caches_ = {&parts.state.declare_cache(layer_.head_dim, spec_.ratio, layer_.head_dim - rotation_.dimensions())};
  if (spec_.index_keep == 0) return;
  key_column_ = compressor_->input_width();
  key_compressor_ = compressor(prefix + "indexer.compressor.", kIndexHeadDim, "pooled keys");
  key_norm_ = parts.weights.norm(prefix + "indexer.compressor.norm", kIndexHeadDim);
  caches_.index_keys = &parts.state.declare_cache(kIndexHeadDim, spec_.ratio, kIndexHeadDim);
}

void CompressedEntries::declare_shared(ModelParts& parts, const std::string& prefix,
                                       std::vector<DenseWeights::Part>& inputs) {
  const int width = layer_.head_dim;
  inputs.push_back({prefix + "compressor.wkv", width});
  if (spec_.ratio > 1) {
    inputs.push_back({prefix + "compressor.wgate", width});
    compressor_ = Compressor(parts, {.ratio = spec_.ratio, .width = width}, {}, "pooled");
  }
  entry_norm_ = parts.weights.norm(prefix + "compressor.norm", width);
  key_projection_ = &parts.weights.matrix({prefix + "indexer.wk", kIndexHeadDim}, width, {});
  key_norm_ = parts.weights.norm(prefix + "indexer.k_norm", kIndexHeadDim);
  projected_keys_ = parts.workspace.declare("pooled keys", kIndexHeadDim);
  // FP8 could not hold the entries' values.
  caches_.entries = &parts.state.declare_cache(width, spec_.ratio, 0);
  caches_.index_keys = &parts.state.declare_cache(kIndexHeadDim, spec_.ratio, kIndexHeadDim);
}

std::vector<AttentionCost> CompressedEntries::costs(double operations) const {
  std::vector<AttentionCost> all{
      {operations, caches_.entries->entry_bytes(), spec_.ratio, spec_.index_keep > 0 ? spec_.index_keep : INT_MAX}};
  if (index_query_up_ != nullptr)
    all.push_back({2.0 * index_query_up_->rows, caches_.index_keys->entry_bytes(), spec_.ratio});
  return all;
}

HeadTransform CompressedEntries::into_cache(const PagedCache& cache, const DeviceArray<const float>& norm,
                                            HeadRounding rounding) const {
  return {.head_dim = cache.width,
          .normalize = true,
          .norm_weight = norm.get(),
          .epsilon = layer_.epsilon,
          .rope = rotation_.of_head(cache.width),
          .rounding = rounding,
          .cache = cache};
}

void CompressedEntries::make_entries(const Pass& pass, Rows inputs) const {
  const HeadRounding rounding = spec_.shared ? HeadRounding::kNvfp4 : HeadRounding::kFp8BeforeRope;
  const TransformedHeads entries{into_cache(*caches_.entries, entry_norm_, rounding),
                                 compressor_ ? compressor_->pool(pass, inputs) : inputs.columns(0, layer_.head_dim)};
  if (caches_.index_keys == nullptr) return pass.backend.transform_heads(pass.step, {entries});
  TransformedHeads keys{into_cache(*caches_.index_keys, key_norm_, index_rounding())};
  if (key_compressor_) {
    keys.x = key_compressor_->pool(pass, key_inputs(inputs));
  } else {
    keys.x = projected_keys_(pass.step);
    pass.backend.linear(*key_projection_, LinearInput::normalized(entries.x, entry_norm_.get(), layer_.epsilon),
                        keys.x);
  }
  pass.backend.transform_heads(pass.step, {entries, keys});
}

void CompressedEntries::select(const Pass& pass, const LinearInput& query_latent) const {
  Backend& backend = pass.backend;
  const Rows queries = index_queries_(pass.step);
  const Rows inputs = inputs_(pass.step);
  backend.linear(*index_query_up_, query_latent, queries);
  backend.transform_heads(
      pass.step,
      {{{.head_dim = kIndexHeadDim, .rope = rotation_.of_head(kIndexHeadDim), .rounding = index_rounding()}, queries}});
  backend.join(Branch::kFirst);
  Candidates candidates = spec_.candidates;
  if (candidates.keep > 0) candidates.blocks = candidates_.as<int32_t>();
  // The published scores have a further positive factor, which cannot change their order.
  backend.indexer_top_k(pass.step, {queries, inputs.columns(inputs.width - spec_.index_heads, spec_.index_heads),
                                    *caches_.index_keys, spec_.index_keep, selected_.as<int32_t>(), candidates});
}

void CompressedEntries::prepare(const Pass& pass, Rows x, const LinearInput& query_latent, Attention& attention) const {
  attention.entries = *caches_.entries;
  if (projections_.rows() > 0) {
    pass.fork(Branch::kFirst, [&] {
      projections_(pass.backend, x, inputs_(pass.step));
      if (spec_.makes_entries) make_entries(pass, inputs_(pass.step));
    });
  }
  if (spec_.index_keep > 0 && attention.entries.entries_at(pass.step.position_limit - 1) > spec_.index_keep) {
    attention.selected = selected_.as<int32_t>();
    attention.max_selected = spec_.index_keep;
    if (spec_.selects) pass.fork_and_join(Branch::kSecond, [&] { select(pass, query_latent); });
  }
  pass.backend.join(Branch::kFirst);
}

void CompressedEntries::remember(const Pass& pass) const {
  if (compressor_) compressor_->remember(pass, inputs_(pass.step));
  if (key_compressor_) key_compressor_->remember(pass, key_inputs(inputs_(pass.step)));
}

}  // namespace tandem
