#include "text/prompt.h"

#include <nlohmann/json.hpp>

#include "text/history.h"

namespace tandem {

Prompt build_prompt(const ChatFormat& format, const Tokenizer& tokenizer, const Markup& markup,
                    const nlohmann::ordered_json& request) {
  nlohmann::ordered_json completed = request;
  complete_history(markup, completed);
  Prompt prompt{.text = format.render(completed)};
  prompt.tokens = tokenizer.encode(prompt.text, /*add_special_tokens=*/false);
  return prompt;
}

}  // namespace tandem
