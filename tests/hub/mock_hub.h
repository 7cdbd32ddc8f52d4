#pragma once

#include <openssl/sha.h>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "mock_server.h"

namespace tandem::test {

inline std::string sha256(const std::string& content) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest.data());
  std::string hex;
  for (const unsigned char byte : digest) hex += fmt::format("{:02x}", byte);
  return hex;
}

// Answers as huggingface.co does: weights by a redirect to another origin, small files by one within its own.
class MockHub {
 public:
  static constexpr const char* kCommit = "0123456789abcdef0123456789abcdef01234567";

  std::string repo_id = "org/model";
  std::map<std::string, std::string> commits{{"main", kCommit}};  // by branch or tag, as a URL spells it
  std::map<std::string, std::string> files;
  std::map<std::string, std::string> hashes;  // in place of a file's SHA-256
  uint64_t claimed_weight_bytes = 0;          // in place of the real size
  bool honours_ranges = true;
  std::function<void(MockReply&)> spoil_weights = [](MockReply&) {};
  std::function<std::optional<MockReply>(const MockRequest&)> intercept = [](const MockRequest&) {
    return std::nullopt;
  };

  MockServer storage{
      [this](const MockRequest& request) { return intercept(request).value_or(serve_weights(request)); }};
  MockServer front{[this](const MockRequest& request) { return intercept(request).value_or(serve_front(request)); }};

 private:
  static std::string name_in(const MockRequest& request) {
    return request.path().substr(request.path().rfind('/') + 1);
  }

  // Empty if the repository has no such revision.
  [[nodiscard]] std::string commit_in(const MockRequest& request) const {
    const std::string folder = request.path().substr(0, request.path().rfind('/'));
    const std::string revision = folder.substr(fmt::format("/{}/resolve/", repo_id).size());
    for (const auto& [name, commit] : commits) {
      if (revision == name || revision == commit) return commit;
    }
    return "";
  }

  MockReply serve_front(const MockRequest& request) {
    const std::string name = name_in(request);
    if (request.path().starts_with("/small/")) return {200, "", files.at(name)};
    if (!request.path().starts_with("/" + repo_id + "/resolve/")) return {401, "X-Error-Code: RepoNotFound\r\n"};
    const std::string commit = commit_in(request);
    if (commit.empty()) return {404, "X-Error-Code: RevisionNotFound\r\n"};
    if (!files.contains(name)) return {404, "X-Error-Code: EntryNotFound\r\n"};
    const std::string identity = fmt::format("X-Repo-Commit: {}\r\nX-Linked-ETag: \"{}\"\r\n", commit,
                                             hashes.contains(name) ? hashes[name] : sha256(files[name]));
    if (!name.ends_with(".safetensors")) return {307, identity + "Location: /small/" + name + "\r\n", "moved"};
    const uint64_t bytes = claimed_weight_bytes > 0 ? claimed_weight_bytes : files[name].size();
    return {302, fmt::format("{}X-Linked-Size: {}\r\nLocation: {}/{}\r\n", identity, bytes, storage.url(), name),
            "moved"};
  }

  MockReply serve_weights(const MockRequest& request) {
    MockReply reply{200, "", files.at(name_in(request))};
    if (const std::string range = request.header("Range"); !range.empty() && honours_ranges) {
      const size_t first = std::stoul(range.substr(range.find('=') + 1));
      const size_t size = reply.body.size();
      const size_t last = range.ends_with('-') ? size - 1 : std::stoul(range.substr(range.find('-') + 1));
      reply = {206, fmt::format("Content-Range: bytes {}-{}/{}\r\n", first, last, size),
               reply.body.substr(first, last + 1 - first)};
    }
    spoil_weights(reply);
    return reply;
  }
};

}  // namespace tandem::test
