#pragma once

#include <string>

#include "layers/connection.h"

namespace tandem {

struct GatedResidualSpec {
  int hidden = 0;
  int rank = 0;  // a multiple of kPanelRows
  float epsilon = 0;
};

// Qwen3.8-Flash-Next's connection over kResiduals residuals. Each is normalised by itself. A low-rank network gives a
// gate for every channel of them, and their gated mean is the block's input. A further gate for each residual says how
// much of the block's output it takes in.
class GatedResidual final : public Connection {
 public:
  // Before the LM head, no output follows.
  GatedResidual(ModelParts& parts, const std::string& prefix, const GatedResidualSpec& spec, bool before_block);

  void advance(const Pass& pass, Rows block_output, Rows residuals, Rows block_input) const override;
  void preview(const Pass& pass, Rows residuals, Rows block_input) const override;

 private:
  struct Room {
    Activation normalized;
    Activation low_rank;  // and then the gates for the block's output
    Activation gates;
  };

  void mix(const Pass& pass, const Room& room, Rows block_output, Rows residuals, Rows block_input) const;

  GatedResidualSpec spec_;
  DeviceArray<const float> norm_;
  Linear down_;
  const Matrix* up_;
  Room room_;
  Room preview_room_;
};

}  // namespace tandem
