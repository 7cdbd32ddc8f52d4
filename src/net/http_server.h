#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/failure.h"
#include "net/memory_budget.h"

namespace tandem {

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20;

// A route throws this, before it has changed anything, if a request refers to more input than `most_input_bytes`. It is
// then asked again on a thread for large requests. This is no error, and so no std::exception.
struct LargeInput {};

struct HttpRequest {
  std::string method;                                       // HEAD arrives as GET
  std::string path;                                         // percent-decoded, without the query
  std::map<std::string, std::string, std::less<>> headers;  // by name in lower case; of a repeated one, the first
  bool on_loopback = false;                                 // the server listens only there
  bool has_body = false;                                    // known before it is read
  std::string body;
  MemoryBudget::Lease* memory = nullptr;  // has room for the body, and lasts as long as the reply
  size_t most_input_bytes = SIZE_MAX;     // that the route may work through on the thread that it is given

  // Empty if it is absent.
  [[nodiscard]] std::string_view header(std::string_view name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string_view() : found->second;
  }
};

// A whole reply, or one part of a streamed one. Status and headers count in the first piece only.
struct HttpPiece {
  int status = 200;
  std::string_view content_type = "application/json";
  std::vector<std::string> headers;  // "Name: value", and never a client's text
  std::string body;
  bool last = true;
  std::string reason;  // of a 4xx, for the log
};

// An answer in the making. It is asked for pieces only as fast as the client reads them, by one thread at a time,
// and destroyed after the last one or as soon as the client leaves.
class HttpReply {
 public:
  virtual ~HttpReply() = default;

  // Whatever is ready. After an empty answer, the next call comes with the Waker's news, or half a second later.
  virtual std::optional<HttpPiece> poll() = 0;

  // Whether the next poll() may take long, so that it must not run on the I/O thread.
  [[nodiscard]] virtual bool is_large() const { return false; }

  // The last piece, when the server stops first.
  virtual HttpPiece interrupt(std::string_view reason) = 0;
};

// A reply that is known already.
std::unique_ptr<HttpReply> ready_reply(HttpPiece piece);

// Says that a reply has news. Safe from any thread for as long as that reply lives.
using Waker = std::function<void()>;

// What a server does with its requests.
struct HttpRoutes {
  // Sees each request before its body is read, on the I/O thread. It may answer at once, which spares the upload.
  std::function<std::optional<HttpPiece>(const HttpRequest&)> screen;
  // Runs on a worker thread, except for a request with no body, which it must answer quickly on the I/O thread.
  std::function<std::unique_ptr<HttpReply>(const HttpRequest&, Waker)> answer;
  // Words the server's own refusals: broken HTTP, or a request for which there is no room.
  std::function<HttpPiece(const HttpRequest&, const Failure&)> refuse;
};

// Whether `text` is a numeric address that can only mean this machine, such as 127.0.0.1, ::1 or 0.0.0.0.
bool is_local_address(const std::string& text);

class HttpServer {
 public:
  // Listens at once, or throws Error. Port 0 picks a free one.
  HttpServer(const std::string& host, uint16_t port, HttpRoutes routes);
  ~HttpServer();

  // An address that reaches the server from this machine, such as "http://127.0.0.1:30000".
  [[nodiscard]] std::string local_url() const;
  [[nodiscard]] uint16_t port() const;

  // Takes no more requests, and calls `done` on another thread once the open ones are answered.
  void drain(std::function<void()> done);

  // Interrupts the open replies and gives their clients a moment to read why. No route runs after it returns.
  void stop(const std::string& reason);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace tandem
