#pragma once

// HTTP/1 as bytes.

#include <string>
#include <string_view>

#include "net/http_server.h"

namespace tandem {

// A request's target, percent-decoded and without its query.
std::string decode_path(std::string_view target);

// What goes on the wire around the pieces of one reply.
struct Framing {
  struct Frame {
    std::string before;
    std::string_view body;  // the piece's own
    std::string after;
  };

  bool keep_alive = false;
  bool can_chunk = true;  // an HTTP/1.0 stream ends by closing instead
  bool headers_only = false;
  bool started = false;
  bool chunked = false;

  Frame frame(const HttpPiece& piece);

 private:
  std::string headers(const HttpPiece& first);
};

}  // namespace tandem
