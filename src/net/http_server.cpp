#include "net/http_server.h"

#include <poll.h>

#include <array>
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
#include <chrono>
#include <future>
#include <unordered_set>
#include <utility>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "net/http_wire.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
namespace http = beast::http;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Parser = http::request_parser<http::string_body>;

constexpr auto kAwait = asio::as_tuple(asio::use_awaitable);
constexpr std::chrono::seconds kClientPatience{300};  // to send one request, or to read one piece of a reply
constexpr std::chrono::milliseconds kPollInterval{500};
constexpr std::chrono::seconds kLinger{5};
constexpr std::chrono::seconds kStopGrace{2};
constexpr double kRestSeconds = 1;
constexpr double kSlowUploadSeconds = 10;
constexpr size_t kLargeBodyBytes = size_t{2} << 20;
constexpr size_t kReadBytes = size_t{16} << 10;

class ReadyReply final : public HttpReply {
 public:
  explicit ReadyReply(HttpPiece piece) : piece_(std::move(piece)) {}
  std::optional<HttpPiece> poll() override { return std::move(piece_); }
  HttpPiece interrupt(std::string_view /*reason*/) override { return std::move(piece_); }

 private:
  HttpPiece piece_;
};

// Nothing if the client is gone, or there is no error.
std::optional<Failure> describe_bad_http(ErrorCode error) {
  const bool from_parser = error.category() == make_error_code(http::error::bad_method).category();
  if (!from_parser || error == http::error::end_of_stream) return std::nullopt;
  if (error == http::error::body_limit)
    return Failure{413, fmt::format("The body is over the limit of {} MiB", kMaxBodyBytes >> 20)};
  if (error == http::error::header_limit)
    return Failure{431, fmt::format("The headers are over the limit of {} KiB", kMaxHeaderBytes >> 10)};
  return Failure{400, fmt::format("This is not an HTTP/1 request: {}", error.message())};
}

HttpRequest read_headers(const Parser& parser, bool on_loopback) {
  const auto& message = parser.get();
  HttpRequest request{.method = message.method() == http::verb::head ? "GET" : std::string(message.method_string()),
                      .path = decode_path(message.target()),
                      .on_loopback = on_loopback,
                      .has_body = parser.chunked() || (parser.is_header_done() && !parser.is_done())};
  for (const auto& field : message) request.headers.emplace(lower_case(field.name_string()), field.value());
  return request;
}

void log_refusal(const HttpRequest& request, const HttpPiece& piece) {
  if (piece.status < 400 || piece.status >= 500) return;
  log::warning("{:.16} {:.200}: {} {:.600}", request.method, request.path, piece.status, piece.reason);
}

class HttpConnection;

// Once the server runs, only the I/O thread changes this.
struct Shared {
  HttpRoutes routes;
  MemoryBudget budget;
  bool on_loopback = false;
  std::unordered_set<HttpConnection*> connections;
  bool closing = false;                    // no more requests are read
  std::optional<std::string> stop_reason;  // and the open ones are interrupted
  asio::io_context io{1};
  // Work that may take seconds has threads of its own, so that ordinary requests never queue behind it.
  asio::thread_pool readers{4};
  asio::thread_pool large_readers{2};
  asio::thread_pool large_writers{2};
};

// One client's socket. It reads a request, has the routes answer it, writes the reply's pieces, and starts again.
// All of it runs on the I/O thread, but for the routes' own work.
class HttpConnection : public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Shared& shared, tcp::socket socket)
      : shared_(shared), stream_(std::move(socket)), news_(shared.io), memory_(shared.budget) {
    ErrorCode ignored;
    stream_.socket().set_option(tcp::no_delay(true), ignored);
    buffer_.reserve(kReadBytes);
    shared_.connections.insert(this);
  }
  ~HttpConnection() { shared_.connections.erase(this); }

  static asio::awaitable<void> serve(std::shared_ptr<HttpConnection> self) {
    try {
      for (bool again = true; again && !self->shared_.closing;) again = co_await self->exchange();
    } catch (const std::exception& error) {
      log::error("Dropped a connection: {}", error.what());
    }
    self->memory_.release();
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
    HttpRequest request;
    Framing framing;
    std::optional<HttpPiece> refusal;
    const bool is_whole = co_await read(request, framing, refusal);
    if (!is_whole) {
      uploading_since_.reset();
      memory_.release();
      if (refusal) co_await refuse_and_linger(request, *refusal);
      co_return false;
    }
    replying_ = true;
    watch_for_hang_up();
    std::unique_ptr<HttpReply> reply;
    if (refusal) {
      reply = ready_reply(std::move(*refusal));
    } else if (request.body.empty()) {
      reply = shared_.routes.answer(request, waker());
    } else {
      if (request.body.size() <= kLargeBodyBytes)
        reply =
            co_await asio::co_spawn(shared_.readers, answer(request, kLargeBodyBytes, waker()), asio::use_awaitable);
      if (!reply)
        reply = co_await asio::co_spawn(shared_.large_readers, answer(request, SIZE_MAX, waker()), asio::use_awaitable);
      std::string().swap(request.body);
    }
    const bool delivered = co_await deliver(request, *reply, framing);
    memory_.release();
    replying_ = false;
    resting_since_ = monotonic_seconds();
    co_return (delivered && framing.keep_alive && !hung_up_);
  }

  // Null if the request's input is larger than that.
  asio::awaitable<std::unique_ptr<HttpReply>> answer(HttpRequest& request, size_t most_input_bytes, Waker wake) const {
    request.most_input_bytes = most_input_bytes;
    try {
      co_return shared_.routes.answer(request, std::move(wake));
    } catch (const LargeInput&) {
      co_return nullptr;
    }
  }

  static asio::awaitable<std::optional<HttpPiece>> next_piece(HttpReply& reply) { co_return reply.poll(); }

  // Says whether the whole request has come. One that is refused by its headers is not read further.
  asio::awaitable<bool> read(HttpRequest& request, Framing& framing, std::optional<HttpPiece>& refusal) {
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxBodyBytes);
    stream_.expires_after(kClientPatience);
    ErrorCode error = co_await skip_empty_lines();
    if (!error) error = std::get<0>(co_await http::async_read_header(stream_, buffer_, parser, kAwait));
    resting_since_.reset();
    auto& message = parser.get();
    request = read_headers(parser, shared_.on_loopback);
    request.memory = &memory_;
    framing.keep_alive = message.keep_alive();
    framing.can_chunk = message.version() >= 11;
    framing.headers_only = message.method() == http::verb::head;
    if (!error) refusal = shared_.routes.screen(request);
    if (refusal) co_return parser.is_done();

    bool awaits_leave = beast::iequals(message[http::field::expect], "100-continue");
    uploading_since_ = monotonic_seconds();
    while (!error && !parser.is_done()) {
      if (!make_room(parser.content_length().value_or(message.body().capacity()))) {
        refusal = shared_.routes.refuse(request, unavailable(kBudgetIsSpent));
        co_return false;
      }
      if (std::exchange(awaits_leave, false)) {
        const Framing::Frame leave{.body = "HTTP/1.1 100 Continue\r\n\r\n"};
        co_await write(leave);
      }
      error = std::get<0>(co_await http::async_read_some(stream_, buffer_, parser, kAwait));
    }
    uploading_since_.reset();
    if (const std::optional<Failure> failure = describe_bad_http(error))
      refusal = shared_.routes.refuse(request, *failure);
    request.body = std::move(message.body());
    co_return !error;
  }

  // Some clients end a body with a line end that its length does not count.
  asio::awaitable<ErrorCode> skip_empty_lines() {
    for (;;) {
      const std::string_view pending(static_cast<const char*>(buffer_.data().data()), buffer_.size());
      buffer_.consume(std::min(pending.find_first_not_of("\r\n"), pending.size()));
      if (buffer_.size() > 0) co_return ErrorCode();
      const auto [error, count] = co_await stream_.async_read_some(buffer_.prepare(kReadBytes), kAwait);
      if (error) co_return error;
      buffer_.commit(count);
    }
  }

  // When the budget is spent, uploads that drag on lose their connections.
  bool make_room(size_t bytes) {
    if (memory_.grow_to(bytes)) return true;
    const double now = monotonic_seconds();
    for (HttpConnection* other : shared_.connections) {
      if (other == this || now - other->uploading_since_.value_or(now) <= kSlowUploadSeconds) continue;
      other->memory_.release();
      other->close();
    }
    return memory_.grow_to(bytes);
  }

  // Closing with unread input would reset the connection before the client has seen the refusal.
  asio::awaitable<void> refuse_and_linger(const HttpRequest& request, const HttpPiece& refusal) {
    log_refusal(request, refusal);
    const Framing::Frame frame = Framing().frame(refusal);
    co_await write(frame);
    ErrorCode error;
    stream_.socket().shutdown(tcp::socket::shutdown_send, error);
    stream_.expires_after(kLinger);
    buffer_.clear();
    while (!error) error = std::get<0>(co_await stream_.async_read_some(buffer_.prepare(kReadBytes), kAwait));
  }

  asio::awaitable<bool> deliver(const HttpRequest& request, HttpReply& reply, Framing& framing) {
    while (!hung_up_) {
      has_news_ = false;
      std::optional<HttpPiece> piece;
      if (shared_.stop_reason) {
        piece = reply.interrupt(*shared_.stop_reason);
      } else if (reply.is_large()) {
        piece = co_await asio::co_spawn(shared_.large_writers, next_piece(reply), asio::use_awaitable);
      } else {
        piece = reply.poll();
      }
      if (!piece) {
        news_.expires_after(kPollInterval);
        if (!has_news_) co_await news_.async_wait(kAwait);
        if (!has_news_ && peer_has_closed()) hung_up_ = true;
        continue;
      }
      if (!framing.started) log_refusal(request, *piece);
      if (shared_.closing) framing.keep_alive = false;
      const Framing::Frame frame = framing.frame(*piece);
      const bool written = co_await write(frame);
      if (!written || piece->last) co_return written;
    }
    co_return false;
  }

  asio::awaitable<bool> write(const Framing::Frame& frame) {
    stream_.expires_after(kClientPatience);
    const std::array<asio::const_buffer, 3> buffers{asio::buffer(frame.before), asio::buffer(frame.body),
                                                    asio::buffer(frame.after)};
    const auto [error, count] = co_await asio::async_write(stream_, buffers, kAwait);
    co_return !error;
  }

  // Sees a hang-up at once, unless unread bytes come before it. A peek leaves the next request where it is, so the
  // watch may outlast this one. It then uses up the only notice of a hang-up, which the waiting read would never get.
  void watch_for_hang_up() {
    stream_.socket().async_receive(asio::buffer(&peeked_, 1), tcp::socket::message_peek,
                                   [self = shared_from_this()](ErrorCode error, size_t /*count*/) {
                                     if (!error) return;
                                     self->hung_up_ = true;
                                     self->wind_up();
                                   });
  }

  // Also behind unread bytes.
  bool peer_has_closed() {
    pollfd watched{.fd = stream_.socket().native_handle(), .events = POLLRDHUP};
    return !stream_.socket().is_open() || ::poll(&watched, 1, 0) > 0;
  }

  void wake() {
    has_news_ = true;
    news_.cancel();
  }

  Waker waker() {
    return [weak = weak_from_this(), &io = shared_.io] {
      asio::post(io, [weak] {
        if (const auto self = weak.lock()) self->wake();
      });
    };
  }

  Shared& shared_;
  beast::tcp_stream stream_;
  beast::flat_buffer buffer_{2 * kMaxHeaderBytes};  // the limit also bounds a chunk's header
  asio::steady_timer news_;                         // cancelled to end a wait for the reply's next piece
  MemoryBudget::Lease memory_;
  char peeked_ = 0;
  std::optional<double> resting_since_;
  std::optional<double> uploading_since_;
  bool replying_ = false;
  bool has_news_ = false;
  bool hung_up_ = false;
};

bool is_loopback(const asio::ip::address& address) {
  if (address.is_v6() && address.to_v6().is_v4_mapped())
    return asio::ip::make_address_v4(asio::ip::v4_mapped, address.to_v6()).is_loopback();
  return address.is_loopback();
}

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

bool is_local_address(const std::string& text) {
  ErrorCode error;
  const asio::ip::address address = asio::ip::make_address(text, error);
  return !error && (is_loopback(address) || address.is_unspecified());
}

std::unique_ptr<HttpReply> ready_reply(HttpPiece piece) { return std::make_unique<ReadyReply>(std::move(piece)); }

class HttpServer::Impl {
 public:
  Impl(const std::string& host, uint16_t port, HttpRoutes routes)
      : shared_{.routes = std::move(routes)}, acceptor_(shared_.io) {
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
    shared_.on_loopback = is_loopback(endpoint_.address());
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
        for (HttpConnection* connection : shared_.connections) connection->close();
      });
    }
    io_thread_.get();
    for (asio::thread_pool* pool : {&shared_.readers, &shared_.large_readers, &shared_.large_writers}) pool->join();
  }

 private:
  void wind_up() {
    shared_.closing = true;
    acceptor_.close();
    for (HttpConnection* connection : shared_.connections) connection->wind_up();
  }

  asio::awaitable<void> accept() {
    asio::steady_timer pause(shared_.io);
    while (!shared_.closing) {
      auto [error, socket] = co_await acceptor_.async_accept(kAwait);
      if (!error) {
        asio::co_spawn(shared_.io, HttpConnection::serve(std::make_shared<HttpConnection>(shared_, std::move(socket))),
                       asio::detached);
      } else if (!shared_.closing) {
        // Out of descriptors, most likely. New clients wait in the backlog until others leave.
        for (HttpConnection* connection : shared_.connections) connection->close_if_resting();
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

HttpServer::HttpServer(const std::string& host, uint16_t port, HttpRoutes routes)
    : impl_(std::make_unique<Impl>(host, port, std::move(routes))) {}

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

}  // namespace tandem
