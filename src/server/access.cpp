#include "server/access.h"

#include <algorithm>
#include <cctype>
#include <utility>

namespace tandem::server {
namespace {

// Takes as long wherever the first wrong byte is.
bool is_key(std::string_view given, std::string_view key) {
  if (given.size() != key.size()) return false;
  unsigned difference = 0;
  for (size_t i = 0; i < key.size(); ++i) difference |= static_cast<uint8_t>(given[i] ^ key[i]);
  return difference == 0;
}

class ReplyWithHeaders final : public HttpReply {
 public:
  ReplyWithHeaders(std::unique_ptr<HttpReply> reply, std::vector<std::string> headers)
      : reply_(std::move(reply)), headers_(std::move(headers)) {}

  std::optional<HttpPiece> poll() override {
    std::optional<HttpPiece> piece = reply_->poll();
    return piece ? std::optional(extended(std::move(*piece))) : std::nullopt;
  }
  HttpPiece interrupt(std::string_view reason) override { return extended(reply_->interrupt(reason)); }

 private:
  HttpPiece extended(HttpPiece piece) {
    for (std::string& header : std::exchange(headers_, {})) piece.headers.push_back(std::move(header));
    return piece;
  }

  std::unique_ptr<HttpReply> reply_;
  std::vector<std::string> headers_;
};

}  // namespace

bool Access::admits(const HttpRequest& request) const {
  constexpr std::string_view kScheme = "bearer ";
  if (!key || is_key(request.api_key, *key)) return true;
  const std::string_view given = request.authorization;
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  return std::ranges::equal(given.substr(0, kScheme.size()), kScheme, {}, lower) &&
         is_key(given.substr(kScheme.size()), *key);
}

std::vector<std::string> Access::origin_headers(const HttpRequest& request) const {
  const auto allowed = std::ranges::find_if(
      origins, [&](const std::string& origin) { return origin == "*" || origin == request.origin; });
  if (request.origin.empty() || allowed == origins.end()) return {};
  return {"Access-Control-Allow-Origin: " + *allowed, "Vary: Origin"};
}

HttpPiece preflight() {
  return {.content_type = "text/plain",
          .headers = {"Access-Control-Allow-Methods: GET, POST, PUT", "Access-Control-Allow-Headers: *, Authorization",
                      "Access-Control-Max-Age: 600"}};
}

std::unique_ptr<HttpReply> with_headers(std::unique_ptr<HttpReply> reply, std::vector<std::string> headers) {
  if (headers.empty()) return reply;
  return std::make_unique<ReplyWithHeaders>(std::move(reply), std::move(headers));
}

}  // namespace tandem::server
