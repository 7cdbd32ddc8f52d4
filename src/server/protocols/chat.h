#pragma once

// What chats, messages and responses share. Each first puts its request into the shape of an OpenAI chat.

#include "server/generation.h"

namespace tandem::server {

// What a protocol knows beyond the fields of a chat.
struct ChatExtras {
  std::optional<bool> thinks;  // if neither the request nor the server's defaults say; else the model decides
  size_t announced_tools = 0;  // the last of `tools`, whose definitions are in the messages
};

// Its prompt, sampling, grammar and parser. The caller sets its length. Throws BadRequest.
Completion read_conversation(Json& chat, const ServedModel& model, const ChatExtras& extras = {});

// Throws Error if --default-chat-template-kwargs would fail every chat.
void check_template_kwargs(const ServedModel& model);

// Starts a chat from another protocol's body, with the fields that all of them spell alike. Throws BadRequest.
Json common_chat_fields(const Field& body, const ServedModel& model);

// A part of a chat message's content, and an entry of its tool_calls.
Json text_part(std::string_view text);
Json history_call(std::string_view id, std::string_view name, Json arguments);
// What a hosted tool did, in a conversation that began at its owner's server, as text.
std::string hosted_tool_record(const Field& item);

// Whether the model ended its turn, and asked for a tool in it.
bool ends_with_calls(const Sequence& sequence);

// A random one, such as "call_5f3a...".
std::string new_item_id(std::string_view prefix);

// Follows an answer as it grows, for protocols that stream it part by part.
class AnswerReader {
 public:
  struct News {
    size_t index;  // of the part
    const AnswerPart& part;
    bool starts;
    std::string_view text;
    bool ends;
  };

  // What it has not yet returned. The answer must be that of the earlier calls.
  std::vector<News> read(const Sequence& sequence);

 private:
  size_t part_ = 0;
  std::optional<size_t> bytes_;  // nothing until that part has started
};

}  // namespace tandem::server
