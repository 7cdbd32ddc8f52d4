#include "layers/hyper_connection.h"

#include <cmath>

namespace tandem {

using Fill = TensorSpec::Fill;

StreamMixer::StreamMixer(ModelParts& parts, const std::string& prefix, const std::string& norm, const StreamSpec& spec,
                         int outputs)
    : spec_(spec),
      outputs_(outputs),
      projection_(parts.weights.floats({prefix + "fn",
                                        "F32",
                                        {outputs, kStreams * spec.hidden},
                                        Fill::kCentred,
                                        1 / std::sqrt(static_cast<float>(kStreams * spec.hidden))})),
      base_(parts.weights.floats({prefix + "base", "F32", {outputs}, Fill::kCentred, 0.1F})),
      scale_(parts.weights.floats({prefix + "scale", "F32", {outputs == kHyperMixes ? 3 : 1}, Fill::kPositive, 0.3F})),
      norm_(parts.weights.norm(norm, spec.hidden)),
      mixes_(parts.workspace.declare("mixes", kHyperMixes)) {}

void StreamMixer::collapse(const Pass& pass, Rows streams, Rows block_input) const {
  pass.backend.collapse_streams({projection_.get(), base_.get(), scale_.get(), outputs_, spec_.sinkhorn_iterations,
                                 spec_.mix_epsilon, spec_.norm_epsilon, norm_.get()},
                                streams, mixes_(pass.step), block_input);
}

void StreamMixer::expand(const Pass& pass, Rows streams, Rows block_output) const {
  pass.backend.expand_streams(streams, mixes_(pass.step), block_output);
}

}  // namespace tandem
