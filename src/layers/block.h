#pragma once

#include "layers/parts.h"

namespace tandem {

// Half of a layer: any kind of attention, or any feed-forward network. Its constructor declares its weights, caches
// and activations to a ModelParts, which owns them.
class Block {
 public:
  virtual ~Block() = default;

  // `x` and `out` are [the step's tokens, hidden]. `x` is already normalised. `out` is overwritten with this rank's
  // term of the result, and the model adds up the ranks' terms. A step may be captured in a CUDA graph, so whatever
  // a block keeps between steps lives in the KvCache.
  virtual void forward(const Pass& pass, Rows x, Rows out) const = 0;

  // Whether, in this step, it can use an early look at its input: the residual as the feed-forward block before
  // it finds it, normalised as for its own forward(). If so, the model calls guess() with that, in Pass::guess().
  [[nodiscard]] virtual bool wants_to_guess(const Pass& /*pass*/) const { return false; }
  virtual void guess(const Pass& /*pass*/, Rows /*x*/) const {}
};

}  // namespace tandem
