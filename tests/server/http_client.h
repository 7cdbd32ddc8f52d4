#pragma once

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tandem::test {

struct Response {
  int status = 0;
  std::string head;
  std::string body;
};

// Speaks HTTP byte by byte on loopback, so that tests can also speak it badly.
class HttpClient {
 public:
  explicit HttpClient(uint16_t port) : socket_(::socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 20};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
      throw std::runtime_error("cannot connect");
    }
  }
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient() { close(socket_); }

  void send(std::string_view bytes) const { ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }

  void finish_sending() const { shutdown(socket_, SHUT_WR); }

  void post(std::string_view path, std::string_view body, std::string_view headers = "") const {
    send(fmt::format("POST {} HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n{}", path, headers, body.size(), body));
  }

  Response get(std::string_view path, std::string_view headers = "") {
    send(fmt::format("GET {} HTTP/1.1\r\n{}\r\n", path, headers));
    return read_response();
  }

  Response read_head() {
    Response response{.head = read_through("\r\n\r\n")};
    response.status = std::stoi(response.head.substr(response.head.find(' ')));
    return response;
  }

  // Empty at the end of the body.
  std::string read_chunk() {
    std::string chunk = read(std::stoul(read_through("\r\n"), nullptr, 16));
    if (read(2) != "\r\n") throw std::runtime_error("a chunk is longer than it said");
    return chunk;
  }

  Response read_response() {
    constexpr std::string_view kLength = "Content-Length: ";
    Response response = read_head();
    if (const size_t at = response.head.find(kLength); at != std::string::npos) {
      response.body = read(std::stoul(response.head.substr(at + kLength.size())));
    } else {
      for (std::string chunk = read_chunk(); !chunk.empty(); chunk = read_chunk()) response.body += chunk;
    }
    return response;
  }

  std::string read_until_closed() {
    while (receive()) continue;
    return read(pending_.size());
  }

 private:
  bool receive() {
    std::array<char, 4096> buffer{};
    const ssize_t count = recv(socket_, buffer.data(), buffer.size(), 0);
    if (count < 0) throw std::runtime_error("the server is silent, or has reset the connection");
    pending_.append(buffer.data(), count);
    return count > 0;
  }

  void receive_more() {
    if (!receive()) throw std::runtime_error("the server closed the connection early");
  }

  std::string read(size_t count) {
    while (pending_.size() < count) receive_more();
    std::string bytes = pending_.substr(0, count);
    pending_.erase(0, count);
    return bytes;
  }

  std::string read_through(std::string_view end) {
    while (pending_.find(end) == std::string::npos) receive_more();
    return read(pending_.find(end) + end.size());
  }

  int socket_;
  std::string pending_;
};

}  // namespace tandem::test
