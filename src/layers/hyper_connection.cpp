#include "layers/hyper_connection.h"

#include <cmath>

namespace tandem {

HyperMixer::HyperMixer(ModelParts& parts, const std::string& prefix, const std::string& norm,
                       const HyperConnectionSpec& spec, int outputs, Collapse collapse, const HyperMixer* earlier)
    : spec_(spec),
      outputs_(outputs),
      collapse_(collapse),
      earlier_(earlier),
      norm_(parts.weights.norm(norm, spec.hidden)),
      mixes_(parts.workspace.declare_carried("mixes", kHyperMixes)),
      unused_mixes_(parts.workspace.declare_short("unused mixes", kHyperMixes)) {
  if (outputs == 0) return;
  using Fill = TensorSpec::Fill;
  const int width = kResiduals * spec.hidden;
  projection_ = parts.weights.floats({prefix + "fn",
                                      spec.projection_dtype,
                                      {outputs, width},
                                      Fill::kCentred,
                                      1 / std::sqrt(static_cast<float>(width))});
  base_ = parts.weights.floats({prefix + "base", "F32", {outputs}, Fill::kCentred, 0.1F});
  scale_ = parts.weights.floats({prefix + "scale", "F32", {outputs == kHyperMixes ? 3 : 1}, Fill::kPositive, 0.3F});
}

HyperConnection HyperMixer::connection() const {
  return {projection_.get(), base_.get(),        scale_.get(), outputs_, spec_.sinkhorn_iterations,
          spec_.mix_epsilon, spec_.norm_epsilon, norm_.get(),  collapse_};
}

void HyperMixer::advance(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const {
  pass.backend.mix_residuals(block_output, connection(), residuals, mixes_(pass.step), block_input);
}

void HyperMixer::take_in(const Pass& pass, Rows block_output, Rows residuals, Rows /*block_input*/) const {
  pass.backend.mix_residuals(block_output, {}, residuals, mixes_(pass.step), {});
}

void HyperMixer::preview(const Pass& pass, Rows residuals, Rows block_input) const {
  HyperConnection likely = (collapse_ == Collapse::kEarlierPre ? earlier_ : this)->connection();
  likely.outputs = kResiduals;
  likely.norm_weight = norm_.get();
  likely.collapse = Collapse::kOwnPre;
  pass.backend.mix_residuals({}, likely, residuals, unused_mixes_(pass.step), block_input);
}

}  // namespace tandem
