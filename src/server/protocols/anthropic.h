#pragma once

#include "server/protocols/reply.h"

namespace tandem::server::anthropic {

std::unique_ptr<Translation> read_message(Json& body, const ServedModel& model, Generation& generation);
HttpPiece count_tokens(const Call& call);

Json error(const Failure& failure);

// Reads it by way of an OpenAI chat. Throws BadRequest.
Completion read_request(const Field& body, const ServedModel& model);

}  // namespace tandem::server::anthropic
