#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "chat/templates/conversation.h"
#include "chat/templates/markup.h"
#include "chat/templates/prompt.h"

namespace tandem {

// Keeps a client's text from forging a turn. Markers are the added tokens that a chat format writes, and the special
// ones. quote() puts kQuoteMark wherever the client's text spells one, the format renders the marks along with the
// text, and encode() takes them out again. A prompt that spells no marker gets the tokens of Tokenizer::encode.
class Markers {
 public:
  // format_text holds every marker that the format can write. The tokenizer must outlive this.
  Markers(const Tokenizer& tokenizer, std::string_view format_text, const Markup& markup);

  void quote(Conversation& conversation) const;
  [[nodiscard]] Prompt encode(std::string rendered) const;

 private:
  // From the least to the most powerful.
  enum class Kind : uint8_t {
    kText,
    kAnswerMarkup,  // special, and marks reasoning or calls: assistants write it, and system prompts teach it
    kControl,       // any other special token
    kTurn,          // starts or ends a turn or a tool's result
  };

  // These quote the markers of kind `least` and above.
  void quote_json(Conversation::Json& value, Kind least) const;
  void quote_text(std::string& text, Kind least) const;

  [[nodiscard]] bool starts_with_marker(std::string_view text, Kind least) const;
  [[nodiscard]] bool completes_a_tag(std::string_view text, Kind least) const;

  const Tokenizer& tokenizer_;
  std::vector<Kind> kinds_;  // by token
  Kind least_from_assistant_;
};

}  // namespace tandem
