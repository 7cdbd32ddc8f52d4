#include "tokenizer/end_tokens.h"

#include "checkpoint/gguf/gguf.h"
#include "checkpoint/model_files.h"
#include "base/strings.h"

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

std::vector<int32_t> end_of_turn_tokens(const std::filesystem::path& model, const Tokenizer& tokenizer) {
  const std::string family = is_gguf(model) ? Gguf(model).metadata().text("general.architecture")
                                            : load_model_config(model).text("model_type", "");
  std::vector<std::string> markers;
  if (is_among(family, "glm4_moe glm4moe")) markers = {"<|endoftext|>", "<|user|>", "<|observation|>"};
  if (is_among(family, "kimi_k2 deepseek_v3 deepseek2")) markers = {"<|im_end|>"};
  if (is_among(family, "minimax_m2 minimax-m2")) markers = {"[e~["};
  return end_of_turn_tokens(markers, tokenizer);
}

}  // namespace tandem
