#pragma once

// Places system and developer messages for formats that have no turn for them after the first.

#include <functional>
#include <string>

#include "chat/templates/conversation.h"

namespace tandem {

// Attaches each message that `misplaced` picks to the user message or tool result before it, or else to the one after
// it. That adds no user turn, at which many formats drop earlier reasoning and so rewrite the cached prefix. One with
// neither neighbour joins the assistant's text before it, after `user_turn_opening`, which is the format's text
// between those two turns. Without that text, it becomes a user message.
// `misplaced` gets a system or developer message and the one that now precedes it, which is null at the top.
using InstructionFilter = std::function<bool(Conversation::Json& message, const Conversation::Json& previous)>;
void attach_instructions(Conversation::Json& messages, const InstructionFilter& misplaced,
                         const std::string& user_turn_opening = {});

// Joins the system messages at the top into one, with an empty line between them.
void join_leading_system_messages(Conversation::Json& messages);

}  // namespace tandem
