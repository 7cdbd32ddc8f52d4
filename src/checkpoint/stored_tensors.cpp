#include "checkpoint/stored_tensors.h"

#include <algorithm>

#include "base/error.h"

namespace tandem {

const TensorInfo* StoredTensors::find(const TensorSpec& published) {
  const auto found = entries_.find(published.name);
  if (found == entries_.end()) return nullptr;
  found->second.used = true;
  return &found->second.tensor.info;
}

std::vector<std::string> StoredTensors::unused() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : entries_) {
    if (!entry.used) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

void StoredTensors::read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const {
  const Entry& entry = entries_.at(tensor.name);
  const uint64_t bytes = entry.tensor.bytes;
  ensure(offset <= bytes && destination.size() <= bytes - offset, "a read lies within its tensor");
  entry.file->read(entry.tensor.offset + offset, destination);
  entry.file->require_unchanged();
}

void StoredTensors::require_unchanged() const {
  for (const File& file : files_) require_version(file.name(), file.version());
}

std::vector<FileVersion> StoredTensors::file_versions() const {
  std::vector<FileVersion> versions;
  versions.reserve(files_.size());
  for (const File& file : files_) versions.push_back(file.version());
  return versions;
}

std::vector<std::string> StoredTensors::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

void StoredTensors::add(const ByteSource& file, std::vector<StoredTensor> tensors) {
  for (StoredTensor& tensor : tensors) {
    std::string key = tensor.info.name;
    const auto [at, is_new] = entries_.try_emplace(std::move(key), Entry{std::move(tensor), &file});
    if (!is_new) {
      fail("tensor {:.200} is in both {} and {}; download the model again into an empty folder", at->first,
           at->second.file->name(), file.name());
    }
  }
}

const TensorInfo* StoredTensors::stored(const std::string& name) const {
  const auto found = entries_.find(name);
  return found == entries_.end() ? nullptr : &found->second.tensor.info;
}

}  // namespace tandem
