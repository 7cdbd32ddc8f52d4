#pragma once

#include <string>

#include "layers/connection.h"

namespace tandem {

struct HyperConnectionSpec {
  int hidden = 0;
  int sinkhorn_iterations = 0;
  float mix_epsilon = 0;
  float norm_epsilon = 0;
  const char* projection_dtype = "F32";  // as published
};

// A hyper-connection (mHC) over kResiduals residuals. A block's output is added by the weights of the connection before
// that block.
class HyperMixer final : public Connection {
 public:
  // `outputs` is as in HyperConnection. With Collapse::kEarlierPre, a preview needs the `earlier` connection.
  HyperMixer(ModelParts& parts, const std::string& prefix, const std::string& norm, const HyperConnectionSpec& spec,
             int outputs, Collapse collapse = Collapse::kOwnPre, const HyperMixer* earlier = nullptr);

  void advance(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const override;
  void take_in(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const override;
  void preview(const Pass& pass, Rows residuals, Rows block_input) const override;

 private:
  [[nodiscard]] HyperConnection connection() const;

  HyperConnectionSpec spec_;
  int outputs_;
  Collapse collapse_;
  const HyperMixer* earlier_;
  DeviceArray<const float> projection_;
  DeviceArray<const float> base_;
  DeviceArray<const float> scale_;
  DeviceArray<const float> norm_;
  Activation mixes_;
  Activation unused_mixes_;
};

}  // namespace tandem
