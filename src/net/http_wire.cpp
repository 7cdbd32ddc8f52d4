#include "net/http_wire.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/beast/http/status.hpp>
#include <cctype>
#include <charconv>
#include <utility>

namespace tandem {

std::string decode_path(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (size_t i = 0; i < target.size(); ++i) {
    uint8_t byte = 0;
    const char* digits = target.data() + i + 1;
    if (target[i] == '%' && i + 2 < target.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      path += static_cast<char>(byte);
      i += 2;
    } else {
      path += target[i];
    }
  }
  return path;
}

Framing::Frame Framing::frame(const HttpPiece& piece) {
  Frame frame{.before = std::exchange(started, true) ? "" : headers(piece)};
  if (headers_only) return frame;
  frame.body = piece.body;
  if (chunked && !piece.body.empty()) {
    frame.before += fmt::format("{:x}\r\n", piece.body.size());
    frame.after = "\r\n";
  }
  if (chunked && piece.last) frame.after += "0\r\n\r\n";
  return frame;
}

std::string Framing::headers(const HttpPiece& first) {
  namespace http = boost::beast::http;
  chunked = !first.last && can_chunk;
  keep_alive = keep_alive && (first.last || chunked);
  const std::string_view phrase = http::obsolete_reason(http::int_to_status(first.status));
  std::string bytes = fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\nConnection: {}\r\n", first.status, phrase,
                                  first.content_type, keep_alive ? "keep-alive" : "close");
  for (const std::string& header : first.headers) bytes += header + "\r\n";
  if (first.last) bytes += fmt::format("Content-Length: {}\r\n", first.body.size());
  if (chunked) bytes += "Transfer-Encoding: chunked\r\n";
  return bytes + "\r\n";
}

}  // namespace tandem
