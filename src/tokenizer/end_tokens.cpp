#include "tokenizer/end_tokens.h"

namespace tandem {

std::vector<int32_t> end_of_turn_tokens(std::span<const std::string> markers, const Tokenizer& tokenizer) {
  std::vector<int32_t> ends;
  if (const std::optional<int32_t> eos = tokenizer.eos_token_id()) ends.push_back(*eos);
  for (const std::string& marker : markers) {
    if (const std::vector<int32_t> tokens = tokenizer.encode(marker, false); tokens.size() == 1)
      ends.push_back(tokens[0]);
  }
  return ends;
}

}  // namespace tandem
