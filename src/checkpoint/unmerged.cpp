#include "checkpoint/unmerged.h"

#include <map>

#include "base/error.h"
#include "base/file.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// The rest of the name, and the path, of each entry whose name starts with `prefix`.
std::vector<std::pair<std::string, fs::path>> entries_of(const fs::path& folder, std::string_view prefix) {
  std::vector<std::pair<std::string, fs::path>> found;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with(prefix)) found.emplace_back(name.substr(prefix.size()), entry.path());
  }
  return found;
}

// There are too many files to keep open.
class UnmergedExperts final : public Checkpoint {
 public:
  explicit UnmergedExperts(fs::path folder) : folder_(std::move(folder)) {
    for (const auto& [layer, layer_folder] : entries_of(folder_, "_layer_")) {
      for (const auto& [part, part_folder] : entries_of(layer_folder, "_numa_")) {
        for (const auto& [rest, file] : entries_of(part_folder, "INT")) add(layer, part, rest, file);
      }
    }
  }

  [[nodiscard]] bool empty() const { return tensors_.empty(); }

  const TensorInfo* find(const TensorSpec& published) override {
    const auto found = tensors_.find(published.name);
    if (found == tensors_.end()) return nullptr;
    found->second.used = true;
    return &found->second.info;
  }
  [[nodiscard]] bool contains(const std::string& name) const override { return tensors_.contains(name); }
  [[nodiscard]] std::vector<std::string> unused() const override {
    std::vector<std::string> names;
    for (const auto& [name, entry] : tensors_) {
      if (!entry.used) names.push_back(name);
    }
    return names;
  }
  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    File(tensor.file).read(offset, destination);
    require_version(tensor.file, tensors_.at(tensor.name).version);
  }
  void require_unchanged() const override {
    for (const auto& [name, entry] : tensors_) require_version(entry.info.file, entry.version);
  }
  [[nodiscard]] std::vector<FileVersion> file_versions() const override {
    std::vector<FileVersion> versions;
    versions.reserve(tensors_.size());
    for (const auto& [name, entry] : tensors_) versions.push_back(entry.version);
    return versions;
  }
  [[nodiscard]] std::string location() const override { return folder_.string(); }
  [[nodiscard]] Container container() const override { return Container::kConverted; }

 private:
  struct Entry {
    TensorInfo info;
    FileVersion version;
    bool used = false;
  };

  // `name` is like 4_gate_17_7340032Byte_quant_.kt.
  void add(const std::string& layer, const std::string& part, const std::string& name, const fs::path& file) {
    const bool is_scale = name.ends_with("_scale_.kt");
    if (!is_scale && !name.ends_with("_quant_.kt")) return;
    const size_t projection = name.find('_') + 1;
    const size_t expert = name.find('_', projection) + 1;
    const std::string tensor =
        fmt::format("blk.{}.ffn_{}_exps.{}.numa.{}.{}", layer, name.substr(projection, expert - projection - 1),
                    name.substr(expert, name.find('_', expert) - expert), part, is_scale ? "scale" : "weight");
    const File opened(file);
    const auto elements = static_cast<int64_t>(opened.size() / (is_scale ? sizeof(float) : 1));
    const auto [earlier, is_new] = tensors_.try_emplace(
        tensor, Entry{{tensor, is_scale ? "F32" : "I8", {elements}, file.string()}, opened.version()});
    if (!is_new)
      fail("{} and {} hold the same weights; convert into an empty folder", earlier->second.info.file, file.string());
  }

  fs::path folder_;
  std::map<std::string, Entry> tensors_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_unmerged_experts(const fs::path& folder) {
  auto experts = std::make_unique<UnmergedExperts>(folder);
  return experts->empty() ? nullptr : std::move(experts);
}

}  // namespace tandem
