#pragma once

#include <string>

#include "layers/block.h"

namespace tandem {

// Shapes and names of a gated MLP, or of each of a layer's experts.
struct MlpSpec {
  int hidden = 0;
  int width = 0;
  float swiglu_limit = INFINITY;  // clamps gate from above, and up on both sides
  Storage storage;
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  std::string output_gate;  // optional: a module [1, hidden], whose sigmoid multiplies the output
};

// SwiGLU: down(silu(gate(x)) * up(x)), with gate and up [width, hidden] and down [hidden, width]. A rank holds a range
// of the width.
class Mlp final : public Block {
 public:
  Mlp(ModelParts& parts, const std::string& prefix, const MlpSpec& spec);

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  float swiglu_limit_;
  bool idle_ = false;
  Linear gate_up_;
  const Matrix* down_ = nullptr;
  const Matrix* output_gate_ = nullptr;
  Activation projected_;  // gate, then up
};

}  // namespace tandem
