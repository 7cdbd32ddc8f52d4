#pragma once

// The input of a matrix product, with the step before it that the product takes over.

#include "backend/ops/activations.h"
#include "backend/views.h"

namespace tandem {

enum class Prologue : uint8_t { kNone, kRmsNorm, kSwiglu, kSigmoidGate };

// The rows themselves are left as they are.
struct LinearInput {
  Rows x;
  Prologue prologue = Prologue::kNone;
  const float* operands = nullptr;  // one for each value of x: the norm's weight, or its gate
  int operand_stride = 0;
  float constant = 0;  // the norm's epsilon, or SwiGLU's limit

  // NOLINTNEXTLINE(google-explicit-constructor): plain rows are the usual input
  LinearInput(Rows rows) : x(rows) {}

  static LinearInput normalized(Rows x, const float* weight, float epsilon) {
    return {x, Prologue::kRmsNorm, weight, 0, epsilon};
  }
  // A row of `gate_up` is the gates, then the ups.
  static LinearInput swiglu(Rows gate_up, float limit) {
    return {gate_up.columns(gate_up.width / 2, gate_up.width / 2), Prologue::kSwiglu, gate_up.data, gate_up.stride,
            limit};
  }
  // x times the sigmoid of `gates`.
  static LinearInput gated(Rows x, Rows gates) { return {x, Prologue::kSigmoidGate, gates.data, gates.stride, 0}; }

  [[nodiscard]] TANDEM_INLINE const float* operand_row(int index) const {
    return operands + static_cast<size_t>(index) * operand_stride;
  }

 private:
  LinearInput(Rows rows, Prologue kind, const float* first, int stride, float value)
      : x(rows), prologue(kind), operands(first), operand_stride(stride), constant(value) {}
};

}  // namespace tandem
