#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "chat/templates/chat_format.h"
#include "chat/templates/markup.h"
#include "tokenizer/tokenizer.h"

namespace tandem {

struct Prompt {
  std::string text;
  std::vector<int32_t> tokens;  // not always encode(text): a marker that the client's text spells stays text
};

// The prompt for the body of an OpenAI chat request, of which ChatFormat::render names the keys. Safe from any thread.
// Throws BadRequest for a malformed conversation, or one that the format cannot show.
Prompt build_prompt(const ChatFormat& format, const Tokenizer& tokenizer, const Markup& markup,
                    const nlohmann::ordered_json& request);

}  // namespace tandem
