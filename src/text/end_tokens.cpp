#include "text/end_tokens.h"

#include "checkpoint/model_files.h"

namespace tandem {

std::vector<int32_t> end_of_turn_tokens(const std::filesystem::path& model, const Tokenizer& tokenizer) {
  // By model_type. In GGUF, Kimi-K2 goes by DeepSeek-V3's.
  constexpr std::pair<std::string_view, std::string_view> kEnds[] = {
      {"glm4_moe", "<|endoftext|>"}, {"glm4_moe", "<|user|>"},      {"glm4_moe", "<|observation|>"},
      {"kimi_k2", "<|im_end|>"},     {"deepseek_v3", "<|im_end|>"}, {"minimax_m2", "[e~["}};
  std::vector<int32_t> ends;
  if (const std::optional<int32_t> eos = tokenizer.eos_token_id()) ends.push_back(*eos);
  const std::string family = load_model_config(model).text("model_type", "");
  for (const auto& [model_type, text] : kEnds) {
    if (model_type != family) continue;
    if (const std::vector<int32_t> tokens = tokenizer.encode(text, false); tokens.size() == 1)
      ends.push_back(tokens[0]);
  }
  return ends;
}

}  // namespace tandem
