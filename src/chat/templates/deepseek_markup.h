#pragma once

// What the prompts of DeepSeek-V3.2 and V4 have in common.

#include <string>
#include <string_view>
#include <vector>

#include "chat/templates/chat_format.h"
#include "chat/templates/conversation.h"

namespace tandem::deepseek {

using Json = Conversation::Json;

inline constexpr std::string_view kParagraphBreak = "\n\n";

// The texts in which the two differ.
struct Dialect {
  std::string_view before_tools;
  std::string_view after_tools;
  std::string_view call_block;
};

class Format : public ChatFormat {
 public:
  [[nodiscard]] std::string_view part_separator() const override { return kParagraphBreak; }
  [[nodiscard]] const FormatTraits& traits(bool with_tools) const override;
};

// The encoders find on messages what OpenAI's requests give beside them.
Json annotated_messages(Conversation& conversation);
bool wants_thinking(const Json& options);

// The tools and response schema that a system or developer message carries.
std::string declarations(const Dialect& dialect, const Json& message);
// An assistant message's tool calls.
std::string invocations(const Dialect& dialect, const Json& calls);

// Puts tool messages in the order of the calls that they answer.
void sort_results(const Json& calls, std::vector<const Json*>& results);

}  // namespace tandem::deepseek
