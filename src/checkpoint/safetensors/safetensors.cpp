#include "checkpoint/safetensors/safetensors.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/safetensors/header.h"
#include "checkpoint/stored_tensors.h"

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
  for (const char* extension : {".bin", ".pth"}) {
    if (example_of.contains(extension)) {
      fail("{} has PyTorch weights ({}), which Tandem does not read; use the model's safetensors or GGUF release",
           folder.string(), example_of[extension]);
    }
  }
  fail("{} has neither {} nor {}; download the weights, or pass --load-format dummy for random ones", folder.string(),
       kSingleWeightsFile, kWeightsIndexFile);
}

class Safetensors final : public StoredTensors {
 public:
  explicit Safetensors(const fs::path& folder) : StoredTensors(folder), folder_(folder) {
    // Where a folder has both, transformers too takes the single file.
    if (has_file(kSingleWeightsFile)) {
      add_file(kSingleWeightsFile);
    } else if (has_file(kWeightsIndexFile)) {
      add_shards();
    } else {
      refuse_folder(folder_);
    }
  }

  [[nodiscard]] Container container() const override { return container_; }

 private:
  // A dangling link counts, so that opening it reports it by name.
  [[nodiscard]] bool has_file(const std::string& name) const {
    std::error_code error;
    return fs::exists(fs::symlink_status(folder_ / name, error));
  }

  const File& add_file(const std::string& name) {
    const File& file = open(folder_ / name);
    std::vector<StoredTensor> tensors = read_safetensors_header(file);
    if (holds_converted_experts(tensors)) container_ = Container::kConverted;
    add(file, std::move(tensors));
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
        if (const TensorInfo* tensor = stored(name); tensor == nullptr || tensor->file != file.name()) {
          fail("{} lacks tensor {:.200}, which {} puts there; download both again", file.name(), name,
               kWeightsIndexFile);
        }
      }
    }
  }

  fs::path folder_;
  Container container_ = Container::kSafetensors;
};

}  // namespace

std::unique_ptr<Checkpoint> open_safetensors(const fs::path& folder) { return std::make_unique<Safetensors>(folder); }

}  // namespace tandem
