#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/http.h"

namespace tandem::server {

// Who may use the server.
struct Access {
  std::optional<std::string> key;
  std::vector<std::string> origins;  // of web pages that may call it; "*" is any

  [[nodiscard]] bool admits(const HttpRequest& request) const;

  // What lets the request's page read the reply. Empty if it may not.
  [[nodiscard]] std::vector<std::string> origin_headers(const HttpRequest& request) const;
};

// The answer to a browser that asks whether it may send a request.
HttpPiece preflight();

std::unique_ptr<HttpReply> with_headers(std::unique_ptr<HttpReply> reply, std::vector<std::string> headers);

}  // namespace tandem::server
