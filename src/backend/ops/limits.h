#pragma once

// What a back end must know before its first operation.

#include "base/portable.h"

namespace tandem {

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
