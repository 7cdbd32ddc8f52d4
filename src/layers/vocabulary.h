#pragma once

#include <optional>

#include "layers/parts.h"
#include "layers/shares.h"

namespace tandem {

// The embedding and the head. Each rank has the rows of some of the tokens.
class Vocabulary {
 public:
  // Without `head_module`, the embedding is the head too.
  Vocabulary(ModelParts& parts, const std::string& embedding_module, const std::optional<std::string>& head_module,
             int size, int hidden);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const Matrix& embedding() const { return *embedding_; }
  [[nodiscard]] const Matrix& head() const { return *head_; }

  // Both leave every rank with the whole result.
  void embed(const Pass& pass, float scale, Rows out) const;
  void score(const Pass& pass, Rows x, Rows logits) const;

 private:
  int size_;
  Share tokens_;
  const Matrix* embedding_;
  const Matrix* head_;
};

}  // namespace tandem
