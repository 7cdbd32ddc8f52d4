#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "net/http_server.h"

namespace tandem::server {

// What a page gains by making a browser send a request, even if it cannot read the reply.
enum class Exposure : uint8_t { kStaticFile, kReads, kActs };

// Who may use the server.
struct Access {
  std::optional<std::string> key;
  std::vector<std::string> origins;  // of web pages that may call it; "*" is any
  std::vector<std::string> hosts;    // names that it answers to, beside this machine's own; "*" is any
  std::string own_name;              // as given to --host

  // Whether the request has the API key. Every request passes if the server was started without one.
  [[nodiscard]] bool has_key(const HttpRequest& request) const;

  // A page can reach a server on loopback as its own origin, by pointing its name at 127.0.0.1. The Host header gives
  // that away. It is checked on loopback with no key, and wherever `hosts` is given.
  [[nodiscard]] std::optional<Failure> check_host(const HttpRequest& request) const;
  // Refuses what a browser sends for a page of another origin.
  [[nodiscard]] std::optional<Failure> check_page(const HttpRequest& request, Exposure exposure) const;

  // What lets the request's page read the reply. Empty if it may not.
  [[nodiscard]] std::vector<std::string> origin_headers(const HttpRequest& request) const;
};

// The answer to a browser that asks whether it may send a request.
HttpPiece preflight();

std::unique_ptr<HttpReply> with_headers(std::unique_ptr<HttpReply> reply, std::vector<std::string> headers);

}  // namespace tandem::server
