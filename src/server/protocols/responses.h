#pragma once

// OpenAI's Responses API.

#include "server/protocols/reply.h"
#include "server/protocols/toolbox.h"

namespace tandem::server::responses {

inline constexpr std::string_view kStoredPath = "/v1/responses/";

std::unique_ptr<Translation> read_response(Json& body, const ServedModel& model, Generation& generation);
HttpPiece stored(const Call& call);

Json error(const Failure& failure);

// The steps from a request to a Completion, by way of an OpenAI chat. Each throws BadRequest.

// The whole conversation as the text of a JSON list: the items of the response that it continues, and then its input,
// with stored items in place of references to them.
std::string gather_items(const Field& body, const ResponseStore& store);
// Those of the request, and those that items add.
Toolbox read_tools(const Field& body, const Field& items);
Json read_tool_choice(const Field& choice, const Toolbox& toolbox);
Completion read_request(const Field& body, const Field& items, const ServedModel& model, Toolbox& toolbox);

}  // namespace tandem::server::responses
