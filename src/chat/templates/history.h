#pragma once

// Adds to a conversation what the model needs to see, but its chat format leaves out.

#include "chat/templates/chat_format.h"
#include "chat/templates/conversation.h"
#include "chat/templates/markup.h"

namespace tandem {

// Writes the calls and results that the format would drop or refuse as text, and gives calls the ids that the model
// knows.
void complete_history(const FormatTraits& traits, const Markup& markup, Conversation::Json& messages);

// Lists the tools in the system message, if the format does not.
void declare_tools(const FormatTraits& traits, const Markup& markup, Conversation& conversation);

// Turns a tool message into a user message.
void report_result_as_user(Conversation::Json& message);

}  // namespace tandem
