#include "hub/client.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <ranges>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/log.h"
#include "base/strings.h"
#include "hub/cache.h"
#include "hub/rate_limit.h"

namespace tandem {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kTooManyRequests = 429;

std::string find_endpoint() {
  const std::string endpoint = trimmed(first_variable({"HF_ENDPOINT"}), " /");
  return endpoint.empty() ? "https://huggingface.co" : endpoint;
}

std::string find_token() {
  std::string token = trimmed(first_variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  if (token.empty()) {
    std::filesystem::path file = first_variable({"HF_TOKEN_PATH"});
    if (file.empty()) file = hub_home() / "token";
    std::error_code unreadable;
    if (std::filesystem::exists(file, unreadable)) token = trimmed(read_small_file(file, 4096));
  }
  if (token.find_first_of(" \r\n") != std::string::npos) {
    fail("the Hugging Face token has a space or a line break in it; correct HF_TOKEN or the token file");
  }
  return token;
}

// Scheme, host and port.
std::string_view origin_of(std::string_view url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

std::string hash_in(std::string_view etag) { return trimmed(etag.substr(etag.starts_with("W/") ? 2 : 0), "\""); }

std::string as_url_segment(std::string_view text) {
  std::string segment;
  for (const unsigned char c : text) {
    const bool plain = std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
    segment += plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return segment;
}

// Keeps the first value that a chain of redirects gives.
void keep_first(std::string& kept, const std::string& value) {
  if (kept.empty()) kept = value;
}

// From a header such as: <URL>; rel="next". Empty on the last page.
std::string next_page_in(const std::string& link) {
  const size_t end = link.rfind('>', link.find(R"(rel="next")"));
  const size_t start = link.rfind('<', end);
  const bool has_next = link.find(R"(rel="next")") != std::string::npos && start < end && end != std::string::npos;
  return has_next ? link.substr(start + 1, end - start - 1) : "";
}

// So that it is safe in a URL and below a snapshot's folder.
bool is_plain_path(std::string_view path) {
  return !path.empty() && std::ranges::all_of(std::views::split(path, '/'),
                                              [](auto name) { return is_plain_name({name.begin(), name.end()}); });
}

}  // namespace

bool is_offline() {
  return is_among(lower_case(first_variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})), "1 true yes on");
}

HubClient::HubClient(std::string repo_id, std::string revision, std::chrono::seconds patience)
    : repo_id_(std::move(repo_id)),
      revision_(std::move(revision)),
      patience_(patience),
      endpoint_(find_endpoint()),
      token_(find_token()) {}

FileLookup HubClient::look_up(const std::string& commit, const std::string& name) const {
  std::string found_commit = commit;
  std::string etag;
  std::string size;
  // The hub describes a large file in its redirect, and a small one at the redirect's end.
  std::string url = url_of(commit.empty() ? revision_ : commit, name);
  for (int hop = 0; hop <= kMaxRedirects && !url.empty() && (etag.empty() || size.empty()); ++hop) {
    const HttpClientResponse response = send({.url = url});
    require_answer(commit, response);
    const std::string code = response.header("x-error-code");
    if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return {.surely_absent = !code.empty()};
    if (response.status != 200 && response.redirect.empty()) refuse(name, response);
    keep_first(found_commit, response.header("x-repo-commit"));
    keep_first(etag, response.header("x-linked-etag"));
    keep_first(size, response.header("x-linked-size"));
    if (response.status == 200) {
      keep_first(etag, response.header("etag"));
      keep_first(size, response.header("content-length"));
    }
    url = response.redirect;
  }

  RemoteFile file{name, found_commit, hash_in(etag)};
  const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), file.bytes);
  const bool has_size = error == std::errc() && end == size.data() + size.size() && file.bytes < uint64_t{1} << 50;
  if (!has_size || !is_hex(file.commit, 40) || !(is_hex(file.hash, 40) || is_hex(file.hash, 64))) {
    fail("{} gave no usable commit, hash and size for {} of {}; check HF_ENDPOINT and any proxy", endpoint_, name,
         repo_id_);
  }
  return {file};
}

std::map<std::string, uint64_t> HubClient::list_files(const std::string& commit) const {
  constexpr int kMaxPages = 100;
  constexpr size_t kMaxPageBytes = size_t{16} << 20;
  const std::string what = fmt::format("the list of {}'s files from {}", repo_id_, endpoint_);
  std::map<std::string, uint64_t> files;
  std::string url = fmt::format("{}/api/models/{}/tree/{}?recursive=true", endpoint_, repo_id_,
                                as_url_segment(commit.empty() ? revision_ : commit));
  for (int page = 0; !url.empty(); ++page) {
    if (page == kMaxPages) fail("{} has over {} pages; download the model with another tool", what, kMaxPages);
    std::string body;
    const auto collect = [&](const HttpClientResponse& /*response*/, std::string_view piece) {
      if (body.append(piece).size() > kMaxPageBytes) fail("{} is too long; check HF_ENDPOINT and any proxy", what);
    };
    const HttpClientResponse response = send({.url = url, .sink = collect});
    require_answer(commit, response);
    url = response.redirect.empty() ? next_page_in(response.header("link")) : response.redirect;
    // A mirror passes on links to the hub itself.
    if (response.redirect.empty() && !url.empty() && origin_of(url) != origin_of(endpoint_))
      url = endpoint_ + url.substr(origin_of(url).size());
    if (!response.redirect.empty()) continue;
    if (response.status != 200) refuse("list of files", response);
    const nlohmann::json listing = parse_json_object(R"({"entries": )" + body + "}", what);
    for (nlohmann::json entry : listing["entries"]) {
      if (!entry.is_object() || entry["type"] != "file" || !entry["path"].is_string()) continue;
      if (entry["size"].is_number_unsigned() && is_plain_path(entry["path"].get<std::string>()))
        files[entry["path"]] = entry["size"];
    }
  }
  return files;
}

std::string HubClient::transfer(const RemoteFile& file, uint64_t first_byte, const BodySink& sink,
                                std::optional<uint64_t> last_byte) const {
  std::string url = url_of(file.commit, file.name);
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    const HttpClientResponse response =
        send({.url = url, .first_byte = first_byte, .sink = sink, .last_byte = last_byte});
    if (!response.failure.empty() || response.status / 100 == 2) return response.failure;
    if (response.status >= 500) return fmt::format("HTTP {}", response.status);
    if (response.redirect.empty()) refuse(file.name, response);
    url = response.redirect;
  }
  fail("{} redirects {} of {} more than {} times; check HF_ENDPOINT and any proxy", endpoint_, file.name, repo_id_,
       kMaxRedirects);
}

std::string HubClient::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, repo_id_, as_url_segment(revision), name);
}

HttpClientResponse HubClient::send(HttpClientRequest request) const {
  if (origin_of(request.url) == origin_of(endpoint_)) request.bearer_token = token_;
  for (RateLimitWaits waits(patience_);;) {
    HttpClientResponse response = send_request(request);
    if (response.status != kTooManyRequests) return response;
    const std::optional<std::chrono::seconds> wait = waits.next(response);
    if (!wait) {
      const std::optional<std::chrono::seconds> asked = asked_wait(response);
      fail("{} limits the rate of requests for {} (HTTP 429{}); run again later{}", endpoint_, repo_id_,
           asked ? fmt::format(", for {} s more", asked->count()) : "",
           token_.empty() ? ", or set HF_TOKEN for a higher limit" : "");
    }
    log::warning("{} limits the rate of requests for {} (HTTP 429); waiting {} s", endpoint_, repo_id_, wait->count());
    std::this_thread::sleep_for(*wait);
  }
}

void HubClient::require_answer(const std::string& commit, const HttpClientResponse& response) const {
  if (!response.failure.empty()) {
    fail("cannot reach {} for {} ({}); check the network, or pass a model's folder", endpoint_, repo_id_,
         response.failure);
  }
  if (response.status == 404 && response.header("x-error-code") == "RevisionNotFound")
    fail("{} has no branch, tag or commit {}; check --revision", repo_id_, commit.empty() ? revision_ : commit);
}

void HubClient::refuse(const std::string& name, const HttpClientResponse& response) const {
  if (response.status == 401 || response.status == 403 || response.status == 404) {
    fail(
        "{} is not a folder here, and {} refuses its {} (HTTP {}); check the name, and for a gated or private model {}",
        repo_id_, endpoint_, name, response.status,
        token_.empty() ? "set HF_TOKEN" : "that your token has been given access");
  }
  fail("{} answered HTTP {} for {} of {}; try again later", endpoint_, response.status, name, repo_id_);
}

}  // namespace tandem
