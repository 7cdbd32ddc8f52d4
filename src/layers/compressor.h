#pragma once

#include <string>

#include "layers/parts.h"

namespace tandem {

// Pools each block of tokens into one row. The projections of a block that is not yet complete wait in a ring of the
// sequence's slot.
class Compressor {
 public:
  // `shape` has no pointers yet. `position_bias` is optional, and `pooled` names the result's buffer.
  Compressor(ModelParts& parts, const Compression& shape, DeviceArray<const float> position_bias,
             const std::string& pooled)
      : shape_(shape),
        position_bias_(position_bias),
        pending_(&parts.state.declare_ring(shape.members(), input_width() * static_cast<int>(sizeof(float)),
                                           /*spans_pages=*/shape.overlap)),
        pooled_(parts.workspace.declare(pooled, shape.width)) {}

  // The values, then any gates.
  [[nodiscard]] int input_width() const { return (shape_.gated ? 2 : 1) * shape_.channels(); }

  // The result holds only for the tokens that complete a block. remember() comes at any time afterwards.
  [[nodiscard]] Rows pool(const Pass& pass, Rows projected) const {
    Compression compression = shape_;
    compression.position_bias = position_bias_.get();
    compression.projections = pending_->with_fresh(projected.data, projected.stride);
    pass.backend.compress(pass.step, compression, pooled_(pass.step));
    return pooled_(pass.step);
  }
  void remember(const Pass& pass, Rows projected) const {
    pass.backend.remember(pass.step, pending_->with_fresh(projected.data, projected.stride));
  }

 private:
  Compression shape_;
  DeviceArray<const float> position_bias_;
  const RecentRows* pending_;
  Activation pooled_;
};

}  // namespace tandem
