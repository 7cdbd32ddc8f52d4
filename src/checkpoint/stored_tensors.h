#pragma once

#include <deque>
#include <filesystem>
#include <unordered_map>

#include "base/file.h"
#include "checkpoint/checkpoint.h"

namespace tandem {

// A checkpoint whose tensors lie in files that it keeps open.
class StoredTensors : public Checkpoint {
 public:
  explicit StoredTensors(std::filesystem::path location) : location_(std::move(location)) {}

  const TensorInfo* find(const TensorSpec& published) override;
  [[nodiscard]] bool contains(const std::string& name) const override { return entries_.contains(name); }
  [[nodiscard]] std::vector<std::string> unused() const override;
  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override;
  void require_unchanged() const override;
  [[nodiscard]] std::vector<FileVersion> file_versions() const override;
  [[nodiscard]] std::string location() const override { return location_.string(); }

  // Like find(), but the tensor does not count as used.
  [[nodiscard]] const TensorInfo* stored(const std::string& name) const;
  [[nodiscard]] std::vector<std::string> names() const;

 protected:
  const File& open(const std::filesystem::path& path) { return files_.emplace_back(path); }
  // The file must outlive this.
  void add(const ByteSource& file, std::vector<StoredTensor> tensors);

 private:
  struct Entry {
    StoredTensor tensor;
    const ByteSource* file;
    bool used = false;
  };

  std::filesystem::path location_;
  std::deque<File> files_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace tandem
