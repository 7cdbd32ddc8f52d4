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
      mixes_(parts.workspace.declare("mixes", kHyperMixes)) {}

void HyperMixer::collapse(const Pass& pass, Rows residuals, Rows block_input) const {
  pass.backend.hc_pre({projection_.get(), base_.get(), scale_.get(), outputs_, spec_.sinkhorn_iterations,
                       spec_.mix_epsilon, spec_.norm_epsilon, norm_.get()},
                      residuals, mixes_(pass.step), block_input);
}

void HyperMixer::expand(const Pass& pass, Rows residuals, Rows block_output) const {
  pass.backend.hc_post(residuals, mixes_(pass.step), block_output);
}

}  // namespace tandem
