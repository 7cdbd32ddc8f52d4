#include "server/http.h"

#include <boost/asio/as_tuple.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/core/tcp_stream.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <charconv>
#include <chrono>
#include <future>
#include <unordered_set>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"

namespace tandem::server {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

constexpr auto kAwait = asio::as_tuple(asio::use_awaitable);
constexpr std::chrono::seconds kClientPatience{300};  // to send one request, or to read one piece of a reply
constexpr std::chrono::seconds kLinger{5};
constexpr std::chrono::seconds kStopGrace{2};
constexpr double kRestSeconds = 1;
constexpr size_t kWorkerThreads = 4;
constexpr size_t kReadBytes = size_t{16} << 10;

class ReadyReply final : public HttpReply {
 public:
  explicit ReadyReply(HttpPiece piece) : piece_(std::move(piece)) {}
  std::optional<HttpPiece> poll() override { return std::move(piece_); }
  HttpPiece interrupt(std::string_view /*reason*/) override { return std::move(piece_); }

 private:
  HttpPiece piece_;
};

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

// Turns the pieces of one reply into bytes on the wire.
struct Framing {
  bool keep_alive = false;
  bool can_chunk = true;  // an HTTP/1.0 stream ends by closing instead
  bool head_only = false;
  bool started = false;
  bool chunked = false;

  std::string frame(const HttpPiece& piece) {
    std::string bytes = std::exchange(started, true) ? "" : head(piece);
    if (head_only) return bytes;
    if (!chunked) return bytes + piece.body;
    if (!piece.body.empty()) bytes += fmt::format("{:x}\r\n{}\r\n", piece.body.size(), piece.body);
    if (piece.last) bytes += "0\r\n\r\n";
    return bytes;
  }

  std::string head(const HttpPiece& first) {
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
};

class Connection;

// Once the server runs, only the I/O thread changes this.
struct Shared {
  HttpHandler handler;
  HttpRefusal refusal;
  std::unordered_set<Connection*> connections;
  bool closing = false;                    // no more requests are read
  std::optional<std::string> stop_reason;  // and the open ones are interrupted
  asio::io_context io{1};
  asio::thread_pool workers{kWorkerThreads};
};

class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Shared& shared, tcp::socket socket) : shared_(shared), stream_(std::move(socket)), news_(shared.io) {
    ErrorCode ignored;
    stream_.socket().set_option(tcp::no_delay(true), ignored);
    buffer_.reserve(kReadBytes);
    shared_.connections.insert(this);
  }
  ~Connection() { shared_.connections.erase(this); }

  static asio::awaitable<void> serve(std::shared_ptr<Connection> self) {
    try {
      for (bool again = true; again && !self->shared_.closing;) again = co_await self->exchange();
    } catch (const std::exception& error) {
      log::error("Dropped a connection: {}", error.what());
    }
    self->close();
  }

  void close() { stream_.close(); }

  // If it has been answered, and has begun no further request for a while.
  void close_if_resting() {
    ErrorCode ignored;
    if (resting_since_ && monotonic_seconds() - *resting_since_ > kRestSeconds && buffer_.size() == 0 &&
        stream_.socket().available(ignored) == 0) {
      close();
    }
  }

  void wind_up() {
    if (replying_) {
      wake();
    } else {
      close();
    }
  }

 private:
  // One request and its reply. Says whether the connection can take another.
  asio::awaitable<bool> exchange() {
    Parser parser;
    const ErrorCode error = co_await read(parser);
    if (error) {
      co_await refuse(error);
      co_return false;
    }
    auto& message = parser.get();
    Framing framing{.keep_alive = message.keep_alive(),
                    .can_chunk = message.version() >= 11,
                    .head_only = message.method() == http::verb::head};
    HttpRequest request{.method = framing.head_only ? "GET" : std::string(message.method_string()),
                        .path = decode_path(message.target()),
                        .authorization = std::string(message[http::field::authorization]),
                        .api_key = std::string(message["x-api-key"]),
                        .origin = std::string(message[http::field::origin]),
                        .body = std::move(message.body())};
    replying_ = true;
    watch_for_hang_up();
    std::unique_ptr<HttpReply> reply;
    if (request.body.empty()) {
      reply = shared_.handler(request, waker());
    } else {
      reply = co_await asio::co_spawn(shared_.workers, handle(request, waker()), asio::use_awaitable);
      std::string().swap(request.body);
    }
    const bool delivered = co_await deliver(*reply, framing);
    replying_ = false;
    resting_since_ = monotonic_seconds();
    co_return (delivered && framing.keep_alive && !hung_up_);
  }

  asio::awaitable<std::unique_ptr<HttpReply>> handle(const HttpRequest& request, Waker wake) const {
    co_return shared_.handler(request, std::move(wake));
  }

  asio::awaitable<ErrorCode> read(Parser& parser) {
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxBodyBytes);
    stream_.expires_after(kClientPatience);
    ErrorCode error = std::get<0>(co_await http::async_read_header(stream_, buffer_, parser, kAwait));
    resting_since_.reset();
    if (error || parser.is_done()) co_return error;
    if (beast::iequals(parser.get()[http::field::expect], "100-continue")) {
      co_await write("HTTP/1.1 100 Continue\r\n\r\n");
    }
    error = std::get<0>(co_await http::async_read(stream_, buffer_, parser, kAwait));
    co_return error;
  }

  asio::awaitable<void> refuse(ErrorCode error) {
    const bool from_parser = error.category() == make_error_code(http::error::bad_method).category();
    if (!from_parser || error == http::error::end_of_stream) co_return;
    HttpPiece piece;
    if (error == http::error::body_limit) {
      piece = shared_.refusal(413, fmt::format("The body is over the limit of {} MiB", kMaxBodyBytes >> 20));
    } else if (error == http::error::header_limit) {
      piece = shared_.refusal(431, fmt::format("The headers are over the limit of {} KiB", kMaxHeaderBytes >> 10));
    } else {
      piece = shared_.refusal(400, fmt::format("This is not an HTTP/1 request: {}", error.message()));
    }
    const std::string bytes = Framing().frame(piece);
    co_await write(bytes);
    // Closing with unread input would reset the connection before the client has seen the refusal.
    stream_.socket().shutdown(tcp::socket::shutdown_send, error);
    stream_.expires_after(kLinger);
    while (!error) error = std::get<0>(co_await stream_.async_read_some(buffer_.prepare(kReadBytes), kAwait));
  }

  asio::awaitable<bool> deliver(HttpReply& reply, Framing& framing) {
    while (!hung_up_) {
      const std::optional<HttpPiece> piece = shared_.stop_reason ? reply.interrupt(*shared_.stop_reason) : reply.poll();
      if (!piece) {
        news_.expires_at(asio::steady_timer::time_point::max());
        co_await news_.async_wait(kAwait);
        continue;
      }
      if (shared_.closing) framing.keep_alive = false;
      const std::string bytes = framing.frame(*piece);
      const bool written = co_await write(bytes);
      if (!written || piece->last) co_return written;
    }
    co_return false;
  }

  asio::awaitable<bool> write(std::string_view bytes) {
    stream_.expires_after(kClientPatience);
    const auto [error, count] = co_await asio::async_write(stream_, asio::buffer(bytes), kAwait);
    co_return !error;
  }

  // A peek leaves the next request where it is, so the watch may outlast this one. It then uses up the only notice
  // of a hang-up, which the waiting read would never get.
  void watch_for_hang_up() {
    stream_.socket().async_receive(asio::buffer(&peeked_, 1), tcp::socket::message_peek,
                                   [self = shared_from_this()](ErrorCode error, size_t /*count*/) {
                                     if (!error) return;
                                     self->hung_up_ = true;
                                     self->wind_up();
                                   });
  }

  // No news is lost: deliver() polls and starts to wait without yielding the I/O thread in between.
  void wake() { news_.cancel(); }

  Waker waker() {
    return [weak = weak_from_this(), &io = shared_.io] {
      asio::post(io, [weak] {
        if (const auto self = weak.lock()) self->wake();
      });
    };
  }

  Shared& shared_;
  beast::tcp_stream stream_;
  beast::flat_buffer buffer_;
  asio::steady_timer news_;  // never expires: cancelling it is the signal
  char peeked_ = 0;
  std::optional<double> resting_since_;
  bool replying_ = false;
  bool hung_up_ = false;
};

ErrorCode listen_on(tcp::acceptor& acceptor, const tcp::endpoint& endpoint) {
  ErrorCode error;
  acceptor.open(endpoint.protocol(), error);
  if (!error) acceptor.set_option(tcp::acceptor::reuse_address(true), error);
  if (!error && endpoint.address().is_v6()) acceptor.set_option(asio::ip::v6_only(false), error);
  if (!error) acceptor.bind(endpoint, error);
  if (!error) acceptor.listen(tcp::acceptor::max_listen_connections, error);
  return error;
}

// Prefers IPv4 for a name such as localhost, which has both kinds of address.
tcp::endpoint resolve(asio::io_context& io, const std::string& host, uint16_t port) {
  ErrorCode error;
  const auto found = tcp::resolver(io).resolve(host, "0", tcp::resolver::passive, error);
  if (error) fail("--host {} is not an address: {}. Try 127.0.0.1, 0.0.0.0 or ::0", host, error.message());
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return {entry.endpoint().address(), port};
  }
  return {found.begin()->endpoint().address(), port};
}

}  // namespace

std::unique_ptr<HttpReply> ready_reply(HttpPiece piece) { return std::make_unique<ReadyReply>(std::move(piece)); }

class HttpServer::Impl {
 public:
  Impl(const std::string& host, uint16_t port, HttpHandler handler, HttpRefusal refusal)
      : shared_{.handler = std::move(handler), .refusal = std::move(refusal)}, acceptor_(shared_.io) {
    const tcp::endpoint wanted = resolve(shared_.io, host, port);
    ErrorCode error = listen_on(acceptor_, wanted);
    if (error == asio::error::address_family_not_supported && wanted.address().is_unspecified()) {
      log::warning("This machine has no IPv6, so --host {} listens on IPv4 only", host);
      error = listen_on(acceptor_, {tcp::v4(), port});
    }
    if (error) {
      fail("Cannot listen on port {} of {}: {}. Choose another --port or --host", port, host, error.message());
    }
    endpoint_ = acceptor_.local_endpoint();
    asio::co_spawn(shared_.io, accept(), asio::detached);
    io_thread_ = std::async(std::launch::async, [this] {
      shared_.io.run();
      if (drained_) drained_();
    });
  }

  [[nodiscard]] const tcp::endpoint& endpoint() const { return endpoint_; }

  void drain(std::function<void()> done) {
    asio::post(shared_.io, [this, done = std::move(done)] {
      drained_ = done;
      wind_up();
    });
  }

  void stop(const std::string& reason) {
    if (!io_thread_.valid()) return;
    asio::post(shared_.io, [this, reason] {
      shared_.stop_reason = reason;
      wind_up();
    });
    // The thread ends by itself with the last connection.
    if (io_thread_.wait_for(kStopGrace) == std::future_status::timeout) {
      asio::post(shared_.io, [this] {
        for (Connection* connection : shared_.connections) connection->close();
      });
    }
    io_thread_.get();
    shared_.workers.join();
  }

 private:
  void wind_up() {
    shared_.closing = true;
    acceptor_.close();
    for (Connection* connection : shared_.connections) connection->wind_up();
  }

  asio::awaitable<void> accept() {
    asio::steady_timer pause(shared_.io);
    while (!shared_.closing) {
      auto [error, socket] = co_await acceptor_.async_accept(kAwait);
      if (!error) {
        asio::co_spawn(shared_.io, Connection::serve(std::make_shared<Connection>(shared_, std::move(socket))),
                       asio::detached);
      } else if (!shared_.closing) {
        // Out of descriptors, most likely. New clients wait in the backlog until others leave.
        for (Connection* connection : shared_.connections) connection->close_if_resting();
        log::debug("Cannot accept a connection: {}", error.message());
        pause.expires_after(std::chrono::milliseconds(50));
        co_await pause.async_wait(kAwait);
      }
    }
  }

  Shared shared_;
  tcp::acceptor acceptor_;
  tcp::endpoint endpoint_;
  std::function<void()> drained_;
  std::future<void> io_thread_;
};

HttpServer::HttpServer(const std::string& host, uint16_t port, HttpHandler handler, HttpRefusal refusal)
    : impl_(std::make_unique<Impl>(host, port, std::move(handler), std::move(refusal))) {}

HttpServer::~HttpServer() {
  try {
    stop("The server is stopping");
  } catch (const std::exception& error) {
    log::write(log::Level::kError, error.what());
  }
}

std::string HttpServer::local_url() const {
  const asio::ip::address address = impl_->endpoint().address();
  if (address.is_unspecified()) return fmt::format("http://127.0.0.1:{}", port());
  if (address.is_v6()) return fmt::format("http://[{}]:{}", address.to_string(), port());
  return fmt::format("http://{}:{}", address.to_string(), port());
}

uint16_t HttpServer::port() const { return impl_->endpoint().port(); }

void HttpServer::drain(std::function<void()> done) { impl_->drain(std::move(done)); }

void HttpServer::stop(const std::string& reason) { impl_->stop(reason); }

}  // namespace tandem::server
