#include "checkpoint/safetensors.h"

#include <algorithm>
#include <deque>
#include <unordered_map>

#include "base/error.h"
#include "checkpoint/file.h"
#include "checkpoint/safetensors_format.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::error_code error;
  std::map<fs::path, std::string> example_of;  // by extension
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    example_of.emplace(entry.path().extension(), entry.path().filename().string());
  }
  if (error) fail("cannot read the folder {}: {}", folder.string(), error.message());
  if (example_of.contains(".safetensors")) {
    fail("{} has {} but no {} to list the shards; download that too", folder.string(), example_of[".safetensors"],
         kWeightsIndexFile);
  }
  for (const auto& [extension, format] : {std::pair(".gguf", "GGUF"), {".bin", "PyTorch"}, {".pth", "PyTorch"}}) {
    if (example_of.contains(extension)) {
      fail("{} has {} weights ({}), which Tandem does not read; use the model's safetensors release", folder.string(),
           format, example_of[extension]);
    }
  }
  fail("{} has neither {} nor {}; download the weights, or pass --load-format dummy for random ones", folder.string(),
       kSingleWeightsFile, kWeightsIndexFile);
}

class Safetensors final : public Checkpoint {
 public:
  explicit Safetensors(fs::path folder) : folder_(std::move(folder)) {
    // Where a folder has both, transformers too takes the single file.
    if (has_file(kSingleWeightsFile)) {
      add_file(kSingleWeightsFile);
    } else if (has_file(kWeightsIndexFile)) {
      add_shards();
    } else {
      refuse_folder(folder_);
    }
  }

  const TensorInfo* find(const TensorSpec& published) override {
    const auto found = entries_.find(published.name);
    if (found == entries_.end()) return nullptr;
    found->second.used = true;
    return &found->second.tensor.info;
  }

  [[nodiscard]] std::vector<std::string> unused() const override {
    std::vector<std::string> names;
    for (const auto& [name, entry] : entries_) {
      if (!entry.used) names.push_back(name);
    }
    std::ranges::sort(names);
    return names;
  }

  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    const Entry& entry = entries_.at(tensor.name);
    const uint64_t bytes = entry.tensor.bytes;
    ensure(offset <= bytes && destination.size() <= bytes - offset, "a read lies within its tensor");
    entry.file->read(entry.tensor.offset + offset, destination);
  }

  [[nodiscard]] std::string location() const override { return folder_.string(); }

 private:
  struct Entry {
    StoredTensor tensor;
    const File* file;
    bool used = false;
  };

  // A dangling link counts, so that opening it reports it by name.
  [[nodiscard]] bool has_file(const std::string& name) const {
    std::error_code error;
    return fs::exists(fs::symlink_status(folder_ / name, error));
  }

  const File& add_file(const std::string& name) {
    const File& file = files_.emplace_back(folder_ / name);
    for (StoredTensor& tensor : read_safetensors_header(file)) {
      std::string key = tensor.info.name;
      const auto [at, is_new] = entries_.try_emplace(std::move(key), Entry{std::move(tensor), &file});
      if (!is_new) {
        fail("tensor {:.200} is in both {} and {}; download the model again into an empty folder", at->first,
             at->second.file->name(), file.name());
      }
    }
    return file;
  }

  void add_shards() {
    const auto shards = read_safetensors_index(folder_ / kWeightsIndexFile);
    std::vector<std::string> missing;
    for (const auto& [shard, names] : shards) {
      if (!has_file(shard)) missing.push_back(shard);
    }
    if (!missing.empty()) {
      fail("{} is missing ({} of the {} shards in {} are there); finish the download", (folder_ / missing[0]).string(),
           shards.size() - missing.size(), shards.size(), kWeightsIndexFile);
    }
    for (const auto& [shard, names] : shards) {
      const File& file = add_file(shard);
      for (const std::string& name : names) {
        const auto found = entries_.find(name);
        if (found == entries_.end() || found->second.file != &file) {
          fail("{} lacks tensor {:.200}, which {} puts there; download both again", file.name(), name,
               kWeightsIndexFile);
        }
      }
    }
  }

  fs::path folder_;
  std::deque<File> files_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_safetensors(const fs::path& folder) { return std::make_unique<Safetensors>(folder); }

}  // namespace tandem
