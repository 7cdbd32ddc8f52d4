#include "checkpoint/gguf/gguf.h"

#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "checkpoint/gguf/header.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// A model's files are named NAME-00001-of-00003.gguf and so on, unless it has just one.
class Split {
 public:
  explicit Split(const fs::path& file) : stem_(file.string()) {
    constexpr size_t kEndingSize = std::string_view("-00001-of-00003.gguf").size();
    if (stem_.size() < kEndingSize) return;
    const std::string ending = stem_.substr(stem_.size() - kEndingSize);
    int number = 0;
    int count = 0;
    std::from_chars(&ending[1], &ending[6], number);
    std::from_chars(&ending[10], &ending[15], count);
    if (count < 1 || ending != ending_of(number, count)) return;
    stem_.resize(stem_.size() - kEndingSize);
    count_ = count;
  }

  [[nodiscard]] int count() const { return count_.value_or(1); }
  [[nodiscard]] fs::path file(int index) const { return count_ ? stem_ + ending_of(index + 1, *count_) : stem_; }

 private:
  static std::string ending_of(int number, int count) { return fmt::format("-{:05}-of-{:05}.gguf", number, count); }

  std::string stem_;
  std::optional<int> count_;
};

}  // namespace

Gguf::Gguf(const fs::path& file) : StoredTensors(file) {
  const Split split(file);
  size_t tensor_count = 0;
  for (int index = 0; index < split.count(); ++index) {
    const fs::path path = split.file(index);
    if (std::error_code error; !fs::exists(path, error)) fail("{} is missing; finish the download", path.string());
    const File& part = open(path);
    nlohmann::json keys = nlohmann::json::object();
    std::vector<StoredTensor> tensors = read_gguf_header(part, keys);
    tensor_count += tensors.size();
    add(part, std::move(tensors));

    const Config metadata = Config::of(std::move(keys), part.name());
    const int number = metadata.integer("split.no", 0, UINT16_MAX, 0);
    const int count = std::max(1, metadata.integer("split.count", 0, UINT16_MAX, 1));
    if (number != index || count != split.count()) {
      fail("{} is part {} of {}; give the parts their published names, which end like -00001-of-{:05}.gguf",
           part.name(), number + 1, count, count);
    }
    if (index == 0) metadata_ = metadata;
  }
  if (const size_t listed = metadata().integer("split.tensors.count", 0, INT32_MAX, 0);
      listed != 0 && listed != tensor_count) {
    fail("{} announces {} tensors, but its parts hold {}; download all parts of one upload", location(), listed,
         tensor_count);
  }
}

std::optional<fs::path> find_gguf(const fs::path& folder) {
  std::set<std::string> models;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, error), end;
       !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    if (entry.depth() > 0 || name.starts_with('.')) entry.disable_recursion_pending();
    // Vision projectors and importance matrices come in this container too.
    const bool is_model = name.ends_with(".gguf") && !name.starts_with("mmproj") && !name.starts_with("imatrix");
    if (is_model) models.insert(Split(entry->path()).file(0).string());
  }
  if (models.size() > 1) {
    fail("{} holds {} GGUF models; pass one of them, such as {}", folder.string(), models.size(), *models.begin());
  }
  return models.empty() ? std::nullopt : std::optional<fs::path>(*models.begin());
}

}  // namespace tandem
