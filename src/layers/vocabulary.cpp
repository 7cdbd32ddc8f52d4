#include "layers/vocabulary.h"

#include <cmath>

namespace tandem {

Vocabulary::Vocabulary(ModelParts& parts, const std::string& embedding_module,
                       const std::optional<std::string>& lm_head_module, int size, int hidden)
    : size_(size), tokens_(range_for(parts.shard, size, kPanelRows)) {
  const auto table = [&](const std::string& module, float gain) {
    lm_head_source_ = parts.weights.find({module, size, gain}, hidden, {}).part(tokens_.range);
    return &parts.weights.matrix(lm_head_source_);
  };
  embedding_ = table(embedding_module, lm_head_module ? std::sqrt(static_cast<float>(hidden)) : 1);
  lm_head_ = lm_head_module ? table(*lm_head_module, 1) : embedding_;
}

Vocabulary Vocabulary::for_drafts(DenseWeights& weights) const {
  Vocabulary coarse = *this;
  const Format format = lm_head_->format;
  if (format == Format::kBf16 || format == Format::kF16 || format == Format::kF32)
    coarse.lm_head_ = &weights.matrix(rounded_to_int8(lm_head_source_));
  return coarse;
}

void Vocabulary::embed(const Pass& pass, float scale, Rows out) const {
  pass.backend.embed(pass.step, *embedding_, tokens_.range.first, tokens_.idle ? 0 : scale, out);
  pass.sum_over_ranks(out);
}

void Vocabulary::score(const Pass& pass, Rows x, Rows logits) const {
  if (pass.collectives != nullptr) pass.backend.clear(logits);
  if (!tokens_.idle) pass.backend.linear(*lm_head_, x, logits.columns(tokens_.range.first, tokens_.range.count));
  pass.sum_over_ranks(logits);
}

}  // namespace tandem
