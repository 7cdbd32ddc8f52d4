#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace tandem {

// HF_HOME, or its default.
std::filesystem::path hub_home();

// Whether it can name a branch, tag or commit. If so, it is also a relative path that stays within refs/.
bool is_revision(std::string_view text);

// One `models--org--name` folder, laid out as huggingface_hub does it so that Python tools share the files.
class RepoCache {
 public:
  explicit RepoCache(std::filesystem::path folder) : folder_(std::move(folder)) {}
  // In `root`, or if that is empty in the cache that the environment names.
  static RepoCache of(const std::string& repo_id, std::filesystem::path root);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path snapshot(const std::string& commit) const;
  [[nodiscard]] std::filesystem::path blob(const std::string& hash) const;
  [[nodiscard]] std::filesystem::path partial_blob(const std::string& hash) const;
  [[nodiscard]] std::filesystem::path lock_file(const std::string& hash) const;

  // Empty for a folder that was renamed.
  [[nodiscard]] std::string repo_id() const;

  // A whole commit id stands for itself, and a branch or tag for what its file in refs/ holds. Empty without that file.
  [[nodiscard]] std::string commit_of(const std::string& revision) const;
  // Those that have a snapshot, sorted.
  [[nodiscard]] std::vector<std::string> commits() const;
  void set_ref(const std::string& revision, const std::string& commit) const;

  // Gives a blob its name in a snapshot.
  void link(const std::string& commit, const std::string& file, const std::string& hash) const;

  // Files that a commit is known not to have, so that no one asks for them again.
  [[nodiscard]] bool is_absent(const std::string& commit, const std::string& file) const;
  void mark_absent(const std::string& commit, const std::string& file) const;

 private:
  [[nodiscard]] std::filesystem::path ref_file(const std::string& revision) const;

  std::filesystem::path folder_;
};

}  // namespace tandem
