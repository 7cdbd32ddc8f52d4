#include "layers/mlp.h"

#include <array>

#include "layers/tensor_parallel.h"

namespace tandem {

Mlp::Mlp(ModelParts& parts, const std::string& prefix, const MlpSpec& spec) : swiglu_limit_(spec.swiglu_limit) {
  DenseWeights& weights = parts.weights;
  const MatrixSource gate = weights.find({prefix + spec.gate, spec.width}, spec.hidden, spec.storage);
  const MatrixSource up = weights.find({prefix + spec.up, spec.width}, spec.hidden, spec.storage);
  const MatrixSource down = weights.find({prefix + spec.down, spec.hidden}, spec.width, spec.storage);
  const auto [width, idle] = range_for(parts.shard, spec.width, group_columns(down.format));
  idle_ = idle;
  gate_up_ = weights.linear(std::array{gate.part(width), up.part(width)});
  down_ = &weights.matrix(down.column_part(width));
  projected_ = parts.workspace.declare("projected", gate_up_.rows());
  if (!spec.output_gate.empty()) output_gate_ = &weights.matrix({spec.output_gate, 1}, spec.hidden, {});
}

void Mlp::forward(const Pass& pass, Rows x, Rows out) const {
  if (idle_) return pass.backend.clear(out);
  const Rows gate_up = projected_(pass.step);
  gate_up_(pass.backend, x, gate_up);
  pass.backend.linear(*down_, LinearInput::swiglu(gate_up, swiglu_limit_), out);
  if (output_gate_ == nullptr) return;
  pass.backend.linear(*output_gate_, x, gate_up.columns(0, 1));
  pass.backend.sigmoid_gate(gate_up.columns(0, 1), out);
}

}  // namespace tandem
