#include "checkpoint/gguf/file_names.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "base/error.h"
#include "base/strings.h"

namespace tandem {
namespace {

constexpr std::string_view kGgufExtension = ".gguf";
constexpr size_t kPartEndingSize = std::string_view("-00001-of-00003.gguf").size();

std::string part_ending(int number, int count) { return fmt::format("-{:05}-of-{:05}.gguf", number, count); }

// 0 if its name has no such ending.
int announced_parts(const std::string& file) {
  if (file.size() < kPartEndingSize) return 0;
  const std::string ending = file.substr(file.size() - kPartEndingSize);
  int number = 0;
  int count = 0;
  std::from_chars(&ending[1], &ending[6], number);
  std::from_chars(&ending[10], &ending[15], count);
  return count >= 1 && ending == part_ending(number, count) ? count : 0;
}

std::string stem_of(const std::string& file) {
  return file.substr(0, file.size() - (announced_parts(file) > 0 ? kPartEndingSize : kGgufExtension.size()));
}

bool names_a_type(std::string_view word) {
  if (word.starts_with("iq") || word.starts_with("tq")) word.remove_prefix(1);
  const bool is_quantised = word.size() > 1 && word[0] == 'q' && word[1] >= '1' && word[1] <= '8';
  return is_quantised || is_among(word.substr(0, word.find('_')), "bf16 f16 fp16 f32 mxfp4 nvfp4");
}

// From the last word that names a type, with Unsloth's UD before it. Without such a word it is the whole stem.
std::string short_name_of(const std::string& stem) {
  const std::string lower = lower_case(stem);
  for (size_t end = lower.size(); end > 0;) {
    const size_t start = lower.find_last_of("-./", end - 1) + 1;
    if (names_a_type(std::string_view(lower).substr(start, end - start)))
      return stem.substr(start - (("-" + lower.substr(0, start)).ends_with("-ud-") ? 3 : 0));
    if (start == 0 || lower[start - 1] == '/') break;
    end = start - 1;
  }
  return stem;
}

// A model that was quantised with an importance matrix may end in that word too, but it also names its type.
bool is_model_file(const std::string& path) {
  const std::string name = lower_case(path.substr(path.rfind('/') + 1));
  if (!path.ends_with(kGgufExtension) || name.find("mmproj") != std::string::npos) return false;
  const bool is_matrix =
      name.starts_with("imatrix") || (name.ends_with("imatrix.gguf") && short_name_of(stem_of(name)) == stem_of(name));
  return !is_matrix && !name.starts_with("mtp-");
}

}  // namespace

std::vector<std::string> gguf_parts(const std::string& file) {
  const int count = announced_parts(file);
  if (count == 0) return {file};
  std::vector<std::string> parts(count, stem_of(file));
  for (int index = 0; index < count; ++index) parts[index] += part_ending(index + 1, count);
  return parts;
}

std::vector<GgufVariant> gguf_variants(std::span<const std::string> paths) {
  constexpr int kMostParts = 4096;                      // a name alone must not cost much
  std::multimap<std::string, std::string> first_files;  // by short name
  std::set<std::string> seen;
  for (const std::string& path : paths) {
    const int parts = announced_parts(path);
    if (!is_model_file(path) || parts > kMostParts) continue;
    const std::string first = parts > 0 ? stem_of(path) + part_ending(1, parts) : path;
    if (seen.insert(first).second) first_files.emplace(lower_case(short_name_of(stem_of(path))), first);
  }
  std::vector<GgufVariant> variants;
  variants.reserve(first_files.size());
  for (const auto& [name, file] : first_files)
    variants.push_back({first_files.count(name) > 1 ? stem_of(file) : short_name_of(stem_of(file)), gguf_parts(file)});
  return variants;
}

std::vector<GgufVariant> gguf_variants_in(const std::filesystem::path& folder) {
  namespace fs = std::filesystem;
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, fs::directory_options::skip_permission_denied, error), end;
       !error && entry != end; entry.increment(error)) {
    if (entry.depth() > 0 || entry->path().filename().string().starts_with('.')) entry.disable_recursion_pending();
    paths.push_back(entry->path().lexically_relative(folder).string());
  }
  std::ranges::sort(paths);
  return gguf_variants(paths);
}

const GgufVariant* find_variant(std::span<const GgufVariant> variants, std::string_view name, bool loosely) {
  const std::string wanted = lower_case(std::string(name));
  std::vector<const GgufVariant*> similar;
  for (const GgufVariant& variant : variants) {
    const std::string stem = lower_case(stem_of(variant.files.front()));
    if (lower_case(variant.name) == wanted || stem == wanted || lower_case(variant.files.front()) == wanted)
      return &variant;
    if (stem.ends_with("-" + wanted) || stem.ends_with("." + wanted)) similar.push_back(&variant);
  }
  return loosely && similar.size() == 1 ? similar.front() : nullptr;
}

std::optional<std::filesystem::path> find_gguf(const std::filesystem::path& folder) {
  const std::vector<GgufVariant> models = gguf_variants_in(folder);
  if (models.empty()) return std::nullopt;
  std::filesystem::path first = folder / models.front().files.front();
  if (models.size() > 1)
    fail("{} holds {} GGUF models; pass one of them, such as {}", folder.string(), models.size(), first.string());
  return first;
}

}  // namespace tandem
