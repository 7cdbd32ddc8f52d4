#pragma once

#include <optional>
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
  Activation projected_;  // gate, then up; the activations overwrite gate
};

struct RouterSpec {
  std::string module;                         // the matrix [experts, hidden]
  Router rule;                                // its pointers are set in forward(), from the two arrays below
  DeviceArray<const float> bias;              // optional: [experts]
  DeviceArray<const int32_t> picks_by_token;  // optional: [vocabulary, picks], which replace the top-k
  Storage storage;
};

// A router, routed experts, and optionally a shared expert that every token passes through. The routed experts belong
// to the ExpertStore, and may run on the CPU while the GPU runs the shared one. A rank holds a range of every expert's
// width, and the whole router.
class Moe final : public Block {
 public:
  Moe(ModelParts& parts, RouterSpec router, ExpertLayer experts, std::optional<Mlp> shared = {});

  void forward(const Pass& pass, Rows x, Rows out) const override;

 private:
  RouterSpec router_;
  const Matrix& router_weights_;
  std::optional<Mlp> shared_;
  std::optional<int> layer_;  // index in the ExpertStore; empty if the experts are too narrow to give this rank a range
  Activation logits_;         // [tokens, experts]
  Activation picks_;          // [tokens, picks] of Pick
};

}  // namespace tandem
