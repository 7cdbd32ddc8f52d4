#pragma once

#include <memory>
#include <string_view>

#include "net/http_server.h"
#include "server/protocols/protocol.h"

namespace tandem::server {

// What a route is given.
struct Call {
  const HttpRequest& request;
  const ServedModel& model;
  ErrorWriter write_error;
  Waker wake;
  bool has_key = true;  // a few routes answer without it
};

HttpPiece error_piece(ErrorWriter write_error, const Failure& failure);

// Reads a request and starts its generation. The reply is one JSON value, or server-sent events.
// Throws BadRequest or Overloaded, in which case nothing has reached the engine.
std::unique_ptr<HttpReply> generate_reply(const Call& call, RequestReader read);

}  // namespace tandem::server
