#pragma once

#include "server/reply.h"

namespace tandem::server::anthropic {

std::unique_ptr<Translation> read_message(Json& body, const ServedModel& model, Generation& generation);
HttpPiece count_tokens(const Call& call);

Json error(int status, std::string_view message, bool in_stream);

// The same request as an OpenAI chat. Throws BadRequest.
Json to_chat(const Field& body);

}  // namespace tandem::server::anthropic
