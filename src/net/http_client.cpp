#include "net/http_client.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <array>
#include <exception>
#include <memory>

#include "base/error.h"
#include "base/strings.h"

namespace tandem {
namespace {

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 60;
constexpr size_t kErrorBodyBytes = 1000;

class Curl {
 public:
  static const Curl& get() {
    static const Curl kCurl;
    return kCurl;
  }

  decltype(&curl_easy_init) init;
  decltype(&curl_easy_cleanup) cleanup;
  decltype(&curl_easy_setopt) set;
  decltype(&curl_easy_perform) perform;
  decltype(&curl_easy_getinfo) info;
  decltype(&curl_easy_strerror) describe;
  decltype(&curl_getdate) read_date;

 private:
  Curl() : library_(dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL)) {
    if (library_ == nullptr) library_ = dlopen("libcurl-gnutls.so.4", RTLD_NOW | RTLD_LOCAL);  // what Git brings along
    if (library_ == nullptr)
      fail("downloads, `tandem chat` and `tandem eval` need libcurl.so.4; install it (the package libcurl4)");
    load(init, "curl_easy_init");
    load(cleanup, "curl_easy_cleanup");
    load(set, "curl_easy_setopt");
    load(perform, "curl_easy_perform");
    load(info, "curl_easy_getinfo");
    load(describe, "curl_easy_strerror");
    load(read_date, "curl_getdate");
    cleanup(init());  // the first call sets the library up, and must be alone
  }

  template <class Function>
  void load(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library_, name));
    if (function == nullptr) fail("libcurl.so.4 lacks {}; install it again", name);
  }

  void* library_;
};

struct Exchange {
  const HttpClientRequest& request;
  CURL* handle;
  HttpClientResponse response;
  std::exception_ptr thrown;  // must not unwind through libcurl
};

size_t on_header(char* data, size_t /*one*/, size_t size, void* context) {
  HttpClientResponse& response = static_cast<Exchange*>(context)->response;
  const std::string_view line(data, size);
  if (line.starts_with("HTTP/")) {
    response.headers.clear();  // any so far were a proxy's
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    response.headers[lower_case(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
  }
  return size;
}

size_t on_body(char* data, size_t /*one*/, size_t size, void* context) {
  Exchange& exchange = *static_cast<Exchange*>(context);
  Curl::get().info(exchange.handle, CURLINFO_RESPONSE_CODE, &exchange.response.status);
  try {
    if (exchange.response.status / 100 == 2) {
      exchange.request.sink(exchange.response, {data, size});
    } else {
      exchange.response.error_body.append(data, std::min(size, kErrorBodyBytes - exchange.response.error_body.size()));
    }
  } catch (...) {
    exchange.thrown = std::current_exception();
    return 0;
  }
  return size;
}

int on_progress(void* context, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/, curl_off_t /*sent*/) {
  return *static_cast<Exchange*>(context)->request.cancel ? 1 : 0;
}

void configure(const Curl& curl, Exchange& exchange) {
  const HttpClientRequest& request = exchange.request;
  const auto set = [&](CURLoption option, auto value) { curl.set(exchange.handle, option, value); };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_USERAGENT, "tandem");
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_NOBODY, request.sink ? 0L : 1L);
  if (request.json_body.empty()) {
    set(CURLOPT_BUFFERSIZE, 512L * 1024);
    set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  } else {
    static std::string content_type = "Content-Type: application/json";
    static curl_slist headers{content_type.data(), nullptr};
    set(CURLOPT_HTTPHEADER, &headers);
    set(CURLOPT_POSTFIELDS, request.json_body.c_str());
  }
  set(CURLOPT_HEADERFUNCTION, &on_header);
  set(CURLOPT_HEADERDATA, &exchange);
  set(CURLOPT_WRITEFUNCTION, &on_body);
  set(CURLOPT_WRITEDATA, &exchange);
  if (request.first_byte > 0 || request.last_byte) {
    set(CURLOPT_RANGE,
        fmt::format("{}-{}", request.first_byte, request.last_byte ? std::to_string(*request.last_byte) : "").c_str());
  }
  if (request.cancel != nullptr) {
    set(CURLOPT_NOPROGRESS, 0L);
    set(CURLOPT_XFERINFOFUNCTION, &on_progress);
    set(CURLOPT_XFERINFODATA, &exchange);
  }
  if (!request.bearer_token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, request.bearer_token.c_str());
  }
  const std::string bundle = first_variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
  if (!bundle.empty()) set(CURLOPT_CAINFO, bundle.c_str());
  const std::string folder = first_variable({"SSL_CERT_DIR"});
  if (!folder.empty()) set(CURLOPT_CAPATH, folder.c_str());
}

}  // namespace

std::optional<std::string> http_obstacle() {
  try {
    Curl::get();
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

std::optional<int64_t> parse_http_date(const std::string& text) {
  const int64_t seconds = Curl::get().read_date(text.c_str(), nullptr);
  return seconds < 0 ? std::nullopt : std::optional(seconds);
}

HttpClientResponse send_request(const HttpClientRequest& request) {
  if (!request.url.starts_with("https://") && !request.url.starts_with("http://")) {
    fail("{:.200} is not an http:// or https:// address; check HF_ENDPOINT", request.url);
  }
  const Curl& curl = Curl::get();
  std::array<char, CURL_ERROR_SIZE> detail{};
  const std::unique_ptr<CURL, decltype(curl.cleanup)> handle(curl.init(), curl.cleanup);
  if (!handle) fail("libcurl could not start; pass a model's folder instead");
  Exchange exchange{request, handle.get()};
  configure(curl, exchange);
  curl.set(handle.get(), CURLOPT_ERRORBUFFER, detail.data());

  const CURLcode result = curl.perform(handle.get());
  if (exchange.thrown) std::rethrow_exception(exchange.thrown);
  HttpClientResponse& response = exchange.response;
  if (result != CURLE_OK) response.failure = detail[0] != '\0' ? detail.data() : curl.describe(result);
  curl.info(handle.get(), CURLINFO_RESPONSE_CODE, &response.status);
  const char* redirect = nullptr;
  curl.info(handle.get(), CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) response.redirect = redirect;
  return std::move(response);
}

}  // namespace tandem
