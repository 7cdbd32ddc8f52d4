#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::server {

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20;

struct HttpRequest {
  std::string method;  // HEAD arrives as GET
  std::string path;    // percent-decoded, without the query
  std::string authorization;
  std::string api_key;  // x-api-key
  std::string origin;
  std::string body;
};

// A whole reply, or one part of a streamed one. Status and headers count in the first piece only.
struct HttpPiece {
  int status = 200;
  std::string_view content_type = "application/json";
  std::vector<std::string> headers;  // "Name: value", and never a client's text
  std::string body;
  bool last = true;
};

// An answer in the making. It is asked for pieces only as fast as the client reads them, always on the I/O thread,
// and destroyed after the last one or as soon as the client leaves.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  // Whatever is ready. After an empty answer, the next call waits for the Waker.
  virtual std::optional<HttpPiece> poll() = 0;

  // The last piece, when the server stops first.
  virtual HttpPiece interrupt(std::string_view reason) = 0;
};

// A reply that is known already.
std::unique_ptr<HttpReply> ready_reply(HttpPiece piece);

// Says that a reply has news. Safe from any thread for as long as that reply lives.
using Waker = std::function<void()>;

// Runs on a worker thread, except for a request with no body, which it must answer quickly on the I/O thread.
using HttpHandler = std::function<std::unique_ptr<HttpReply>(const HttpRequest&, Waker)>;

// Words a refusal of something that never reached the handler: broken HTTP, or a request that is too large.
using HttpRefusal = std::function<HttpPiece(int status, std::string_view message)>;

class HttpServer {
 public:
  // Listens at once, or throws Error. Port 0 picks a free one.
  HttpServer(const std::string& host, uint16_t port, HttpHandler handler, HttpRefusal refusal);
  ~HttpServer();

  // An address that reaches the server from this machine, such as "http://127.0.0.1:30000".
  [[nodiscard]] std::string local_url() const;
  [[nodiscard]] uint16_t port() const;

  // Takes no more requests, and calls `done` on another thread once the open ones are answered.
  void drain(std::function<void()> done);

  // Interrupts the open replies and gives their clients a moment to read why. No handler runs after it returns.
  void stop(const std::string& reason);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem::server
