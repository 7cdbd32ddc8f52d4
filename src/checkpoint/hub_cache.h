#pragma once

#include <filesystem>
#include <string>
#include <utility>

namespace tandem {

// HF_HOME, or its default.
std::filesystem::path hub_home();

// One `models--org--name` folder, laid out as huggingface_hub does it so that Python tools share the files.
class RepoCache {
 public:
  explicit RepoCache(std::filesystem::path folder) : folder_(std::move(folder)) {}
  static RepoCache of(const std::string& repo_id);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const;
  [[nodiscard]] std::filesystem::path blob(const std::string& hash) const;
  [[nodiscard]] std::filesystem::path partial_blob(const std::string& hash) const;
  [[nodiscard]] std::filesystem::path lock_file(const std::string& hash) const;

  // Empty for a folder that was renamed.
  [[nodiscard]] std::string repo_id() const;

  // Empty if there is no refs/main.
  [[nodiscard]] std::string main_commit() const;
  // Empty unless there is exactly one snapshot.
  [[nodiscard]] std::string only_commit() const;
  void set_main_commit(const std::string& commit) const;

  // Gives a blob its name in a snapshot.
  void link(const std::string& commit, const std::string& file, const std::string& hash) const;

  // Files that a commit is known not to have, so that no one asks for them again.
  [[nodiscard]] bool is_absent(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace tandem
