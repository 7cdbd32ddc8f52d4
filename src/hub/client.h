#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "net/http_client.h"

namespace tandem {

struct RemoteFile {
  std::string name;
  std::string commit;
  std::string hash;  // 64 digits: SHA-256 of the content. 40 digits: its Git blob id
  uint64_t bytes = 0;
};

struct FileLookup {
  std::optional<RemoteFile> file;
  bool surely_absent = false;  // a mirror's bare 404 may mean only that it does not carry the file
};

// Whether HF_HUB_OFFLINE forbids asking the hub.
bool is_offline();

// One repository at HF_ENDPOINT. The token goes to that origin and to no other that a redirect names.
class HubClient {
 public:
  // The hub counts requests in windows of five minutes.
  static constexpr std::chrono::seconds kFullPatience{900};

  // `patience` is how long one request may wait in all while the hub limits our rate.
  HubClient(std::string repo_id, std::string revision, std::chrono::seconds patience = kFullPatience);

  [[nodiscard]] const std::string& repo_id() const { return repo_id_; }

  // With an empty commit, the hub names that of the revision. Throws if the hub cannot be reached or refuses.
  [[nodiscard]] FileLookup look_up(const std::string& commit, const std::string& name) const;

  // Sizes by path, of the commit or else the revision. A path with any but plain names in it is left out.
  [[nodiscard]] std::map<std::string, uint64_t> list_files(const std::string& commit) const;

  // Returns why the transfer broke, where another try may help, and otherwise nothing. Throws if the hub refuses.
  [[nodiscard]] std::string transfer(const RemoteFile& file, uint64_t first_byte, const BodySink& sink,
                                     std::optional<uint64_t> last_byte = {}) const;

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& name) const;
  [[nodiscard]] HttpClientResponse send(HttpClientRequest request) const;
  // Throws if the hub was not reached, or lacks the revision.
  void require_answer(const std::string& commit, const HttpClientResponse& response) const;
  [[noreturn]] void refuse(const std::string& name, const HttpClientResponse& response) const;

  std::string repo_id_;
  std::string revision_;
  std::chrono::seconds patience_;
  std::string endpoint_;
  std::string token_;
};

}  // namespace tandem
