#pragma once

#include <string>

#include "layers/parts.h"

namespace tandem {

struct StreamSpec {
  int hidden = 0;
  int sinkhorn_iterations = 0;
  float mix_epsilon = 0;
  float norm_epsilon = 0;
};

// Takes the place of a residual connection and its norm where the state is kStreams streams.
class StreamMixer {
 public:
  // `outputs` is kHyperMixes around a block, and kStreams at the model's end, where expand() has no use.
  StreamMixer(ModelParts& parts, const std::string& prefix, const std::string& norm, const StreamSpec& spec,
              int outputs);

  void collapse(const Pass& pass, Rows streams, Rows block_input) const;
  // Uses the mixes of the last collapse().
  void expand(const Pass& pass, Rows streams, Rows block_output) const;

 private:
  StreamSpec spec_;
  int outputs_;
  DeviceArray<const float> projection_;
  DeviceArray<const float> base_;
  DeviceArray<const float> scale_;
  DeviceArray<const float> norm_;
  Activation mixes_;
};

}  // namespace tandem
