#pragma once

// What chats, messages and responses share. Each first puts its request into the shape of an OpenAI chat.

#include "server/generation.h"

namespace tandem::server {

// Its prompt, sampling, grammar and parser. The caller sets its length. Throws BadRequest.
Completion read_conversation(Json& chat, const ServedModel& model);

// Whether it ended by asking for tools, with no call broken off.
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
