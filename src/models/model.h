#pragma once

#include "layers/vocabulary.h"

namespace tandem {

// One rank's layers. Their weights, caches and activations belong to the ModelParts that it was built with.
class Model {
 public:
  virtual ~Model() = default;

  // Runs a step's tokens through every layer. Returns [tokens, hidden] after the final norm, ready for the head.
  [[nodiscard]] virtual Rows forward(const Pass& pass) const = 0;
  [[nodiscard]] virtual const Vocabulary& vocabulary() const = 0;
};

}  // namespace tandem
