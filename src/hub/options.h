#pragma once

#include <filesystem>
#include <string>

namespace tandem {

// Which state of a repository is meant, and where its files are kept.
struct HubOptions {
  std::string revision;         // a branch, tag or commit; empty for main
  std::filesystem::path cache;  // holds the `models--org--name` folders; empty for the one that the environment names

  [[nodiscard]] std::string revision_or_main() const { return revision.empty() ? "main" : revision; }
};

}  // namespace tandem
