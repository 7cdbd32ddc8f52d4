#pragma once

#include <cstdint>
#include <string_view>

#include "checkpoint/config.h"

namespace tandem {

// What to make of a tensor that no layer asked for.
enum class Leftover : uint8_t {
  kUnknown,  // it may change the maths
  kDraft,
  kBeyondLastLayer,
  kRedundant,
};

Leftover judge_leftover(const Config& config, std::string_view tensor);

}  // namespace tandem
