#pragma once

#include <memory>
#include <string_view>

#include "server/http.h"
#include "server/protocol.h"

namespace tandem::server {

HttpPiece error_piece(ErrorWriter write_error, int status, std::string_view message);

// Reads a request and starts its generation. The reply is one JSON value, or server-sent events.
// Throws BadRequest, in which case nothing has reached the engine.
std::unique_ptr<HttpReply> generate_reply(const HttpRequest& request, RequestReader read, ErrorWriter write_error,
                                          const ServedModel& model, Waker wake);

}  // namespace tandem::server
