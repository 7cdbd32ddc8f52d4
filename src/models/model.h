#pragma once

#include "layers/vocabulary.h"
#include "models/draft_head.h"

namespace tandem {

// One rank's layers. Their weights, caches and activations belong to the ModelParts that it was built with.
class Model {
 public:
  virtual ~Model() = default;

  // A step goes through these three in turn. Each ends with the norm that the next one's input needs, as that shares a
  // kernel with the residual's update. So finish() only returns [tokens, hidden], ready for the LM head.
  virtual void embed(const Pass& pass) const = 0;
  virtual void run_layer(const Pass& pass, int layer) const = 0;
  [[nodiscard]] virtual Rows finish(const Pass& pass) const = 0;

  [[nodiscard]] virtual int layers() const = 0;
  [[nodiscard]] virtual const Vocabulary& vocabulary() const = 0;
  // Null unless the parts want one, and the checkpoint has it.
  [[nodiscard]] virtual const DraftHead* draft_head() const = 0;
};

}  // namespace tandem
