#include "hub/headers.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/safetensors/header.h"
#include "checkpoint/stored_tensors.h"
#include "hub/at_once.h"

namespace tandem {
namespace {

constexpr size_t kConnections = 16;
constexpr long kPartialContent = 206;

class HubFile final : public ByteSource {
 public:
  HubFile(const HubClient& hub, const std::string& commit, const std::string& file)
      : hub_(hub), name_(hub.repo_id() + "/" + file) {
    const FileLookup found = hub.look_up(commit, file);
    if (!found.file) fail("the hub has no {}", name_);
    file_ = *found.file;
  }

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] uint64_t size() const override { return file_.bytes; }

  void read(uint64_t offset, std::span<std::byte> destination) const override {
    if (destination.empty()) return;
    const auto take = [&](const HttpClientResponse& response, std::string_view piece) {
      if (response.status != kPartialContent || piece.size() > destination.size())
        fail("the hub sends {} only as a whole", name_);
      std::ranges::copy(std::as_bytes(std::span(piece)), destination.begin());
      destination = destination.subspan(piece.size());
    };
    const std::string failure = hub_.transfer(file_, offset, take, offset + destination.size() - 1);
    if (!destination.empty()) fail("cannot read {} ({})", name_, failure.empty() ? "the reply is too short" : failure);
  }

 private:
  HubClient hub_;
  std::string name_;
  RemoteFile file_;
};

class HubHeaders final : public StoredTensors {
 public:
  HubHeaders(const HubClient& hub, const std::string& commit, const std::vector<std::string>& names)
      : StoredTensors(hub.repo_id()), files_(names.size()) {
    std::vector<std::vector<StoredTensor>> headers(names.size());
    for_each_at_once(names.size(), kConnections, [&](size_t i) {
      files_[i] = std::make_unique<HubFile>(hub, commit, names[i]);
      headers[i] = read_safetensors_header(*files_[i]);
    });
    for (size_t i = 0; i < names.size(); ++i) {
      if (holds_converted_experts(headers[i])) container_ = Container::kConverted;
      add(*files_[i], std::move(headers[i]));
    }
  }

  [[nodiscard]] Container container() const override { return container_; }

 private:
  std::vector<std::unique_ptr<HubFile>> files_;
  Container container_ = Container::kSafetensors;
};

}  // namespace

std::unique_ptr<ByteSource> open_hub_file(const HubClient& hub, const std::string& commit, const std::string& file) {
  return std::make_unique<HubFile>(hub, commit, file);
}

std::unique_ptr<Checkpoint> open_hub_headers(const HubClient& hub, const std::string& commit,
                                             const std::vector<std::string>& files) {
  return std::make_unique<HubHeaders>(hub, commit, files);
}

}  // namespace tandem
