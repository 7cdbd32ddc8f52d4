#pragma once

// Activation functions, the same on every device.

#include <cmath>

#include "base/portable.h"

namespace tandem {

TANDEM_INLINE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

TANDEM_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// The comparisons let NaN through, so that it reaches the logits and fails the request.
TANDEM_INLINE float swiglu(float gate, float up, float limit) {
  gate = gate > limit ? limit : gate;
  up = lesser(greater(up, -limit), limit);
  return gate * sigmoid(gate) * up;
}

}  // namespace tandem
