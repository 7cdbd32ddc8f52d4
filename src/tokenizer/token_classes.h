#pragma once

#include <vector>

#include "tokenizer/tokenizer.h"

namespace tandem {

// A class for each token id, as DeepSeek's Engram hashes them. Tokens that differ only in case, accents, compatibility
// forms or spacing share one. Classes are numbered as they first appear.
std::vector<int32_t> token_classes(const Tokenizer& tokenizer);

}  // namespace tandem
