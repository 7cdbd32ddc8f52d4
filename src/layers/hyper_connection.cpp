#include "layers/hyper_connection.h"

#include <cmath>

namespace tandem {

using Fill = TensorSpec::Fill;

HyperMixer::HyperMixer(ModelParts& parts, const std::string& prefix, const std::string& norm,
                       const HyperConnectionSpec& spec, int outputs)
    : spec_(spec),
      outputs_(outputs),
      projection_(parts.weights.floats({prefix + "fn",
                                        "F32",
                                        {outputs, kResiduals * spec.hidden},
                                        Fill::kCentred,
                                        1 / std::sqrt(static_cast<float>(kResiduals * spec.hidden))})),
      base_(parts.weights.floats({prefix + "base", "F32", {outputs}, Fill::kCentred, 0.1F})),
      scale_(parts.weights.floats({prefix + "scale", "F32", {outputs == kHyperMixes ? 3 : 1}, Fill::kPositive, 0.3F})),
      norm_(parts.weights.norm(norm, spec.hidden)),
      mixes_(parts.workspace.declare_carried("mixes", kHyperMixes)),
      unused_mixes_(parts.workspace.declare_short("unused mixes", kHyperMixes)) {}

HyperConnection HyperMixer::connection(int outputs) const {
  return {projection_.get(),         base_.get(),       scale_.get(),       outputs,
          spec_.sinkhorn_iterations, spec_.mix_epsilon, spec_.norm_epsilon, norm_.get()};
}

void HyperMixer::advance(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const {
  pass.backend.mix_residuals(block_output, connection(outputs_), residuals, mixes_(pass.step), block_input);
}

void HyperMixer::preview(const Pass& pass, Rows residuals, Rows block_input) const {
  pass.backend.mix_residuals({}, connection(kResiduals), residuals, unused_mixes_(pass.step), block_input);
}

}  // namespace tandem
