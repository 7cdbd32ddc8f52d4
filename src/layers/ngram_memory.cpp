#include "layers/ngram_memory.h"

#include <utility>

namespace tandem {

NgramMemory::NgramMemory(ModelParts& parts, const NgramTable& table, Linear projection, float epsilon)
    : table_(&table),
      projection_(std::move(projection)),
      epsilon_(epsilon),
      rows_(parts.workspace.declare("n-gram rows", table.width())),
      projected_(parts.workspace.declare("projected", projection_.rows())) {}

NgramMemory NgramMemory::engram(ModelParts& parts, const std::string& prefix, const NgramTable& table, int hidden,
                                float epsilon, const Storage& storage) {
  DenseWeights& weights = parts.weights;
  NgramMemory memory(parts, table,
                     weights.linear({{prefix + "wkv", (kResiduals + 1) * hidden}}, table.width(), storage), epsilon);
  const auto factors = [&](const char* name) {
    return weights.floats({prefix + name, "BF16", {kResiduals, hidden}, TensorSpec::Fill::kPositive});
  };
  memory.query_weights_ = factors("q_weight");
  // A GGUF has only the product of the two.
  if (weights.checkpoint().container() != Container::kGguf) memory.key_weights_ = factors("k_weight");
  return memory;
}

NgramMemory NgramMemory::with_convolution(ModelParts& parts, const std::string& prefix, const NgramTable& table,
                                          int hidden, float epsilon, int taps, int dilation) {
  DenseWeights& weights = parts.weights;
  const int channels = kResiduals * hidden;
  NgramMemory memory(
      parts, table,
      weights.linear({{prefix + "key_proj", channels}, {prefix + "value_proj", hidden}}, table.width(), {}), epsilon);
  memory.query_weights_ = weights.norm(prefix + "norm_query", channels);
  memory.key_weights_ = weights.norm(prefix + "norm_key", channels);
  memory.conv_norm_ = weights.norm(prefix + "norm_conv", channels);
  memory.taps_ = weights.conv_taps({prefix + "conv1d"}, channels, taps, channels, [](int channel) { return channel; });
  memory.conv_inputs_ = &parts.state.declare_ring((taps - 1) * dilation, channels * static_cast<int>(sizeof(float)),
                                                  /*spans_pages=*/true);
  memory.dilation_ = dilation;
  return memory;
}

void NgramMemory::add_to(const Pass& pass, Rows residuals) const {
  Backend& backend = pass.backend;
  const Rows projected = projected_(pass.step);
  const Rows keys = projected.columns(0, residuals.width);
  table_->fetch(backend, rows_(pass.step));
  projection_(backend, rows_(pass.step), projected);
  backend.recall({keys, projected.columns(keys.width, projected.width - keys.width), query_weights_.get(),
                  key_weights_.get(), epsilon_},
                 residuals);
  if (conv_inputs_ == nullptr) return;
  backend.add_and_norm_each({}, {}, keys, conv_norm_.get(), epsilon_, keys);
  const RecentRows recent = conv_inputs_->with_fresh(keys.data, keys.stride);
  backend.causal_conv(pass.step, {recent, taps_.get(), keys.width, dilation_, /*adds=*/true}, residuals);
  backend.remember(pass.step, recent);
}

}  // namespace tandem
