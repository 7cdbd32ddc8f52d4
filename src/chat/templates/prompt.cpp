#include "chat/templates/prompt.h"

#include <utility>

#include "base/error.h"
#include "chat/templates/conversation.h"
#include "chat/templates/history.h"
#include "chat/templates/markers.h"
#include "chat/templates/quote_mark.h"

namespace tandem {

Prompt build_prompt(const ChatFormat& format, const Tokenizer& tokenizer, const Markup& markup,
                    const nlohmann::ordered_json& request) {
  Conversation conversation(request, format.part_separator());
  const FormatTraits& traits = format.traits(/*with_tools=*/!conversation.tools.is_null());
  const Markers markers(tokenizer, traits.fixed_text, markup);
  complete_history(traits, markup, conversation.messages);
  markers.quote(conversation);
  declare_tools(traits, markup, conversation);
  try {
    return markers.encode(format.write(std::move(conversation)));
  } catch (const BadRequest& error) {
    std::string message = error.what();  // may cite the client's text
    std::erase(message, kQuoteMark);
    throw BadRequest(message);
  }
}

}  // namespace tandem
