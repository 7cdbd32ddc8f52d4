#pragma once

#include <span>
#include <string>
#include <vector>

#include "tokenizer/tokenizer.h"

namespace tandem {

// The tokenizer's EOS, and each of the markers that it has as one token.
std::vector<int32_t> end_of_turn_tokens(std::span<const std::string> markers, const Tokenizer& tokenizer);

}  // namespace tandem
