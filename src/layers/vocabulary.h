#pragma once

#include <optional>

#include "layers/parts.h"
#include "layers/tensor_parallel.h"

namespace tandem {

// The embedding table and the LM head, each [vocabulary, hidden]. A rank holds the rows of a range of token ids.
class Vocabulary {
 public:
  // Without `lm_head_module`, the embedding is the head too.
  Vocabulary(ModelParts& parts, const std::string& embedding_module, const std::optional<std::string>& lm_head_module,
             int size, int hidden);

  // The same, but with an 8-bit copy of an LM head that has more. An MTP layer reads all of it for every draft, and
  // what it drafts changes no output.
  [[nodiscard]] Vocabulary for_drafts(DenseWeights& weights) const;

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Matrix& embedding() const { return *embedding_; }
  [[nodiscard]] const Matrix& lm_head() const { return *lm_head_; }

  // embed() writes [tokens, hidden], repeated if `out` is wider. score() writes [rows of x, vocabulary]. Both end with
  // an all-reduce, so every rank has the whole result.
  void embed(const Pass& pass, float scale, Rows out) const;
  void score(const Pass& pass, Rows x, Rows logits) const;

 private:
  int size_;
  RankRange tokens_;
  const Matrix* embedding_;
  const Matrix* lm_head_;
  MatrixSource lm_head_source_;
};

}  // namespace tandem
