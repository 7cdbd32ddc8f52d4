#pragma once

#include <optional>
#include <string>

#include "layers/parts.h"

namespace tandem {

// Shapes and names of a gated MLP, or of each of a layer's experts.
struct MlpSpec {
  int hidden = 0;
  int width = 0;
  float swiglu_limit = INFINITY;
  Storage storage;
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
};

// A rank has a part of the width, here and in every routed expert.
class Mlp {
 public:
  Mlp(ModelParts& parts, const std::string& prefix, const MlpSpec& spec);

  void forward(const Pass& pass, Rows x, Rows out) const;

 private:
  float swiglu_limit_;
  bool idle_ = false;
  Linear gate_up_;
  const Matrix* down_ = nullptr;
  Activation projected_;
};

struct RouterSpec {
  std::string module;
  Router rule;  // without its pointers, which come from the two arrays
  DeviceArray<const float> bias;
  DeviceArray<const int32_t> picks_by_token;
  Storage storage;
};

// Routed experts, and optionally a shared one that every token passes through.
class Moe {
 public:
  Moe(ModelParts& parts, RouterSpec router, ExpertLayer experts, std::optional<Mlp> shared = {});

  void forward(const Pass& pass, Rows x, Rows out) const;

 private:
  RouterSpec router_;
  const Matrix& router_weights_;
  std::optional<Mlp> shared_;
  std::optional<int> layer_;  // in the expert store, unless the experts are too narrow to give this rank a part
  Activation logits_;
  Activation picks_;
};

}  // namespace tandem
