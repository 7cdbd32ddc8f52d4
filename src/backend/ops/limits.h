#pragma once

// What a back end must know before its first operation.

#include <cstddef>
#include <cstdint>

#include "base/portable.h"

namespace tandem {

// A step of up to this many rows is *short*. It is bound by reading weights and by the kernels' latency, not by
// arithmetic.
inline constexpr int kShortStepRows = 128;

// Chains of operations that may run beside the main one. See Backend::fork().
enum class Branch : uint8_t { kFirst, kSecond, kGuess };
inline constexpr int kBranches = 3;

// The largest arguments that operations will get, from which a back end sizes its scratch memory.
struct StepLimits {
  int tokens = 0;
  int sampled_rows = 0;
  int vocabulary = 0;
  int hidden = 0;
  int widest_input = 0;  // of linear()
  int picks = 0;
  int expert_width = 0;
  int expert_slices = 1;
  int index_entries = 0;  // that one token can choose from
};

}  // namespace tandem
