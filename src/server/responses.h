#pragma once

// OpenAI's Responses API.

#include "server/reply.h"

namespace tandem::server::responses {

inline constexpr std::string_view kStoredPath = "/v1/responses/";

std::unique_ptr<Translation> read_response(Json& body, const ServedModel& model, Generation& generation);
HttpPiece stored(const Call& call);

Json error(int status, std::string_view message, bool in_stream);

// A request's input as a list of items, after those of the response that it continues. Both throw BadRequest.
Json read_items(const Field& body, const ResponseStore& store);
// The same request as an OpenAI chat.
Json to_chat(const Field& body, const Json& items);

}  // namespace tandem::server::responses
