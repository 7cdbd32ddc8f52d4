#include "server/access.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "net/http_wire.h"

namespace tandem::server {
namespace {

// Takes as long wherever the first wrong byte is.
bool is_key(std::string_view given, std::string_view key) {
  if (given.size() != key.size()) return false;
  unsigned difference = 0;
  for (size_t i = 0; i < key.size(); ++i) difference |= static_cast<uint8_t>(given[i] ^ key[i]);
  return difference == 0;
}

// "a:80" gives "a", and "[::1]:80" gives "[::1]".
std::string_view without_port(std::string_view host) {
  const size_t colon = host.rfind(':');
  return colon == std::string_view::npos || host.ends_with(']') ? host : host.substr(0, colon);
}

// No one else's DNS can answer for these.
bool names_this_machine(std::string_view name) {
  if (name.starts_with('[') && name.ends_with(']')) name = name.substr(1, name.size() - 2);
  if (name.ends_with('.')) name.remove_suffix(1);
  return name == "localhost" || name.ends_with(".localhost") || name == "host.docker.internal" ||
         is_local_address(std::string(name));
}

// A browser vouches for this in Sec-Fetch-Site, but only over HTTPS and to localhost. Elsewhere a proxy may have
// changed Host, so our own page also sends a header that a foreign page could not send without asking first.
bool is_same_origin(const HttpRequest& request) {
  const std::string_view site = request.header("sec-fetch-site");
  if (!site.empty()) return site == "same-origin";
  const std::string_view origin = request.header("origin");
  const size_t scheme_end = origin.find("://");
  if (!request.header("x-tandem-page").empty()) return true;
  if (scheme_end == std::string_view::npos || scheme_end + 3 == origin.size()) return false;
  const std::string_view host = origin.substr(scheme_end + 3);
  return host == request.header("host") || host == request.header("x-forwarded-host");
}

bool is_from_browser(const HttpRequest& request) {
  return request.header("user-agent").starts_with("Mozilla/") && !request.header("accept-language").empty();
}

class ReplyWithHeaders final : public HttpReply {
 public:
  ReplyWithHeaders(std::unique_ptr<HttpReply> reply, std::vector<std::string> headers)
      : reply_(std::move(reply)), headers_(std::move(headers)) {}

  std::optional<HttpPiece> poll() override {
    std::optional<HttpPiece> piece = reply_->poll();
    return piece ? std::optional(extended(std::move(*piece))) : std::nullopt;
  }
  [[nodiscard]] bool is_large() const override { return reply_->is_large(); }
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

bool Access::has_key(const HttpRequest& request) const {
  constexpr std::string_view kScheme = "bearer ";
  if (!key || is_key(request.header("x-api-key"), *key)) return true;
  const std::string_view given = request.header("authorization");
  return lower_case(given.substr(0, kScheme.size())) == kScheme && is_key(given.substr(kScheme.size()), *key);
}

std::optional<Failure> Access::check_host(const HttpRequest& request) const {
  const std::string host = lower_case(request.header("host"));
  const std::string_view name = without_port(host);
  const bool is_checked = !hosts.empty() || (request.on_loopback && !key);
  if (!is_checked || host.empty() || names_this_machine(name) || name == lower_case(own_name)) return std::nullopt;
  for (const std::string& listed : hosts) {
    if (const std::string allowed = lower_case(listed); allowed == "*" || allowed == host || allowed == name)
      return std::nullopt;
  }
  return Failure{403, fmt::format("This server does not answer to the name '{:.100}'. If it should, as behind a "
                                  "reverse proxy, start it with that name in --allowed-hosts",
                                  name)};
}

std::optional<Failure> Access::check_page(const HttpRequest& request, Exposure exposure) const {
  if (std::ranges::count(origins, "*") > 0 || !origin_headers(request).empty() || is_same_origin(request))
    return std::nullopt;
  const std::string_view origin = request.header("origin");
  const std::string_view site = request.header("sec-fetch-site");
  if (!origin.empty() && (exposure != Exposure::kStaticFile || !site.empty())) {
    return Failure{403, fmt::format("Pages from '{:.100}' may not call this server. If they should, start it with "
                                    "that origin in --allowed-origins",
                                    origin)};
  }
  const bool acts = exposure == Exposure::kActs;
  const bool follows_link = request.header("sec-fetch-mode") == "navigate" && !acts;
  // Over plain HTTP, a browser does not say which page made it send a GET.
  const bool is_foreign = site.empty() ? acts && is_from_browser(request) : site != "none" && !follows_link;
  if (!is_foreign) return std::nullopt;
  return Failure{403,
                 "Another site's page may not send this request. List its origin in --allowed-origins, and "
                 "have it call with fetch()"};
}

std::vector<std::string> Access::origin_headers(const HttpRequest& request) const {
  const std::string_view given = request.header("origin");
  const auto allowed =
      std::ranges::find_if(origins, [&](const std::string& origin) { return origin == "*" || origin == given; });
  if (given.empty() || allowed == origins.end()) return {};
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
