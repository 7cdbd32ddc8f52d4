#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"

namespace tandem::test {

struct MockRequest {
  std::string text;

  [[nodiscard]] bool is_lm_head() const { return text.starts_with("HEAD "); }
  [[nodiscard]] std::string path() const { return between(" ", " "); }
  [[nodiscard]] std::string header(const std::string& name) const { return between("\n" + name + ": ", "\r"); }

 private:
  [[nodiscard]] std::string between(const std::string& before, const std::string& after) const {
    const size_t found = text.find(before);
    if (found == std::string::npos) return "";
    const size_t start = found + before.size();
    return text.substr(start, text.find(after, start) - start);
  }
};

struct MockReply {
  int status = 200;
  std::string headers;  // each ending in \r\n
  std::string body;
  size_t hang_up_after = std::string::npos;  // bytes of the body
};

// An HTTP server on loopback that answers one request for each connection.
class MockServer {
 public:
  using Handler = std::function<MockReply(const MockRequest&)>;

  explicit MockServer(Handler handler) : handler_(std::move(handler)), listener_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t length = sizeof address;
    ensure(bind(listener_, generic, length) == 0 && listen(listener_, 16) == 0 &&
               getsockname(listener_, generic, &length) == 0,
           "a loopback port is free");
    url_ = fmt::format("http://127.0.0.1:{}", ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = accept(listener_, nullptr, nullptr)) >= 0; close(client)) answer(client);
    });
  }

  ~MockServer() {
    shutdown(listener_, SHUT_RDWR);
    thread_.join();
    close(listener_);
  }

  [[nodiscard]] const std::string& url() const { return url_; }

  // Those since the last call.
  std::vector<MockRequest> take_requests() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  void answer(int client) {
    MockRequest request;
    for (char c = 0; !request.text.ends_with("\r\n\r\n"); request.text += c) {
      if (recv(client, &c, 1, 0) != 1) return;
    }
    const std::scoped_lock lock(mutex_);
    requests_.push_back(request);
    const MockReply reply = handler_(request);
    const std::string text = fmt::format("HTTP/1.1 {} Mock\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}",
                                         reply.status, reply.body.size(), reply.headers,
                                         reply.body.substr(0, request.is_lm_head() ? 0 : reply.hang_up_after));
    send(client, text.data(), text.size(), MSG_NOSIGNAL);
  }

  Handler handler_;
  int listener_;
  std::string url_;
  std::mutex mutex_;
  std::vector<MockRequest> requests_;
  std::thread thread_;
};

}  // namespace tandem::test
