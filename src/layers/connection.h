#pragma once

#include "layers/parts.h"

namespace tandem {

// What leads to a block, or to the LM head: it adds the previous block's output to the residual, and makes the next
// input from that. The residual is one or more vectors of the hidden size for each token. Every rank holds all of it.
class Connection {
 public:
  virtual ~Connection() = default;

  // `block_output` has no data if there is nothing to add. `block_input` is [tokens, hidden].
  virtual void advance(const Pass& pass, Rows block_output, Rows residual, Rows block_input) const = 0;
  // Only needs to add the output, as an advance() without one follows.
  virtual void take_in(const Pass& pass, Rows block_output, Rows residual, Rows block_input) const {
    advance(pass, block_output, residual, block_input);
  }
  // A likely input, from the residual as it was two blocks earlier. It changes nothing else. Only in a short step.
  virtual void preview(const Pass& pass, Rows residual, Rows block_input) const {
    advance(pass, {}, residual, block_input);
  }
};

// The usual one: a single residual, and an RMS norm of it.
class PreNorm final : public Connection {
 public:
  PreNorm(DeviceArray<const float> weight, float epsilon, float output_factor)
      : weight_(weight), epsilon_(epsilon), output_factor_(output_factor) {}

  void advance(const Pass& pass, Rows block_output, Rows residual, Rows block_input) const override {
    if (block_output.data == nullptr) return pass.backend.rms_norm(residual, weight_.get(), epsilon_, block_input);
    pass.backend.add_and_norm(block_output, output_factor_, residual, weight_.get(), epsilon_, block_input);
  }

 private:
  DeviceArray<const float> weight_;
  float epsilon_;
  float output_factor_;
};

}  // namespace tandem
