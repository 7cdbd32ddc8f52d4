#include "layers/gated_residual.h"

namespace tandem {

GatedResidual::GatedResidual(ModelParts& parts, const std::string& prefix, const GatedResidualSpec& spec,
                             bool before_block)
    : spec_(spec) {
  DenseWeights& weights = parts.weights;
  const int width = kResiduals * spec.hidden;
  // All that reads the normalised residuals divides by their number, so the norm does that once.
  norm_ = weights.norm(prefix + "hc_norm", width, "BF16", 1.0F / kResiduals);
  std::vector<DenseWeights::Part> down{{prefix + "input_mix_weight_down", spec.rank}};
  if (before_block) down.push_back({prefix + "block_inject_weight", kResiduals});
  down_ = weights.linear(weights.find_each(down, prefix + "down_inject", width, {}));
  up_ = &weights.matrix({prefix + "input_mix_weight_up", width}, spec.rank, {});
  Workspace& workspace = parts.workspace;
  room_ = {workspace.declare("attended", width), workspace.declare_carried("mixes", spec.rank + kResiduals),
           workspace.declare("projected", width)};
  preview_room_ = {workspace.declare_short("guess residuals", width),
                   workspace.declare_short("unused mixes", spec.rank + kResiduals),
                   workspace.declare_short("guess gates", width)};
}

void GatedResidual::mix(const Pass& pass, const Room& room, Rows block_output, Rows residuals, Rows block_input) const {
  Backend& backend = pass.backend;
  const Rows normalized = room.normalized(pass.step);
  const Rows mixes = room.low_rank(pass.step);
  const Rows low_rank = mixes.columns(0, spec_.rank);
  backend.add_and_norm_each(block_output, mixes.columns(spec_.rank, kResiduals), residuals, norm_.get(), spec_.epsilon,
                            normalized);
  down_(backend, normalized, mixes);
  backend.linear(*up_, LinearInput::gated(low_rank, low_rank), room.gates(pass.step));  // of SiLU
  backend.gate_and_sum(room.gates(pass.step), normalized, block_input);
}

void GatedResidual::advance(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const {
  mix(pass, room_, block_output, residuals, block_input);
}

void GatedResidual::preview(const Pass& pass, Rows residuals, Rows block_input) const {
  mix(pass, preview_room_, {}, residuals, block_input);
}

}  // namespace tandem
