#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string_view>

#include "tokenizer/regex.h"

namespace tandem {

// What becomes of a match. The names are those of tokenizer.json.
enum class SplitBehavior : uint8_t { kIsolated, kRemoved, kMergedWithPrevious, kMergedWithNext, kContiguous };

// One pass over every piece of the text. Split, Digits and ByteLevel are each one of these.
struct SplitStep {
  std::optional<Regex> pattern;  // without one, pieces stay whole
  SplitBehavior behavior = SplitBehavior::kIsolated;
  bool invert = false;            // the gaps count as matches, and the matches as gaps
  bool add_prefix_space = false;  // to each piece that starts without one
};

// Cuts text into the words that merges never cross.
void for_each_word(std::span<const SplitStep> steps, std::string_view text,
                   const std::function<void(std::string_view)>& visit);

}  // namespace tandem
