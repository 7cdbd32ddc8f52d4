#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "models/family.h"

namespace tandem {

// What to make of a tensor that no layer asked for.
enum class Leftover : uint8_t {
  kUnknown,  // it may change the maths
  kDraft,
  kVision,
  kBeyondLastLayer,  // of an ordinary layer that the config does not count
  kRedundant,
};

// Judges the tensors that a checkpoint has left over. A draft layer is known by its tensors and never by a count in
// the config, as a wrong count would then drop an ordinary layer unnoticed.
class Leftovers {
 public:
  Leftovers(const Config& config, std::span<const std::string> tensors);

  [[nodiscard]] Leftover judge(std::string_view tensor) const;

 private:
  const SkippedTensors& skipped_;
  int layers_;
  int first_draft_layer_ = INT32_MAX;
};

}  // namespace tandem
