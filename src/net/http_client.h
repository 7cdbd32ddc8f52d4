#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

struct HttpClientResponse {
  std::string failure;  // why no whole response arrived; empty if one did
  long status = 0;
  std::map<std::string, std::string> headers;  // names in lower case
  std::string redirect;                        // an absolute URL, or empty
  std::string error_body;                      // the start of it, if the status is not 2xx

  [[nodiscard]] std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

// Takes a piece of a 2xx body, after the status and headers are known. What it throws ends the request.
using BodySink = std::function<void(const HttpClientResponse&, std::string_view)>;

struct HttpClientRequest {
  std::string url;
  std::string bearer_token;
  uint64_t first_byte = 0;
  BodySink sink;          // none makes it a HEAD request
  std::string json_body;  // makes it a POST, whose answer may take any time
  std::optional<uint64_t> last_byte;
  const std::atomic<bool>* cancel = nullptr;  // once set, the request fails within a second
};

// Why no request can be sent, if none can.
std::optional<std::string> http_obstacle();

// Seconds since 1970, for a date in any of HTTP's three forms.
std::optional<int64_t> parse_http_date(const std::string& text);

// One HTTP or HTTPS request, following no redirect. Loads libcurl on first use, so that a machine that never
// downloads does not need it. Certificates come from SSL_CERT_FILE or CURL_CA_BUNDLE where one is set.
HttpClientResponse send_request(const HttpClientRequest& request);

}  // namespace tandem
