#pragma once

// What the names of GGUF files say: which belong to one model, and how that is quantised.

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// All files of the model that has this one. They are named NAME-00001-of-00003.gguf and so on, unless it has just one.
std::vector<std::string> gguf_parts(const std::string& file);

struct GgufVariant {
  std::string name;  // such as Q4_K_M or UD-Q4_K_XL; where two would have one name, the whole of their files'
  std::vector<std::string> files;
};

// The models among these relative paths, sorted by name. Vision projectors, importance matrices and draft heads come
// in GGUF files too, and are left out.
std::vector<GgufVariant> gguf_variants(std::span<const std::string> paths);
// Those in a folder and in its subfolders.
std::vector<GgufVariant> gguf_variants_in(const std::filesystem::path& folder);

// The one that has this name, in any case, or whose files have it. With `loosely`, the only one whose name ends so
// will do, as UD-Q4_K_XL does for Q4_K_XL. Null if there is none.
const GgufVariant* find_variant(std::span<const GgufVariant> variants, std::string_view name, bool loosely);

// The one GGUF model in a folder or in its subfolders, if there is any. Throws if there are several.
std::optional<std::filesystem::path> find_gguf(const std::filesystem::path& folder);

}  // namespace tandem
