#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace tandem {

// A checkpoint that has every tensor asked of it. Values are finite, follow the TensorSpec, and depend only on the
// tensor's name and their position in it.
//
//   BF16, F32   kCentred, kPositive
//   F8_E4M3     kCentred, kPositive
//   F8_E8M0     kPositive: the two powers of two around the magnitude
//   I8, U8, I32 kAnyBits
//   I64         kDistinctIds
std::unique_ptr<Checkpoint> make_dummy_checkpoint();

}  // namespace tandem
