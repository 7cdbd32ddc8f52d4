#include "hub/cache.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/file.h"
#include "base/strings.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFolderPrefix = "models--";
constexpr size_t kMaxRevisionBytes = 200;

fs::path expand_home(const std::string& path) {
  if (!path.starts_with("~/")) return path;
  const std::string home = first_variable({"HOME"});
  return fs::path(home.empty() ? "." : home) / path.substr(2);
}

std::string replace_first(std::string text, std::string_view from, std::string_view to) {
  const size_t at = text.find(from);
  return at == std::string::npos ? text : text.replace(at, from.size(), to);
}

}  // namespace

fs::path hub_home() {
  if (const std::string home = first_variable({"HF_HOME"}); !home.empty()) return expand_home(home);
  const std::string caches = first_variable({"XDG_CACHE_HOME"});
  return expand_home(caches.empty() ? "~/.cache" : caches) / "huggingface";
}

bool is_revision(std::string_view text) {
  const auto is_forbidden = [](unsigned char c) { return c <= ' ' || c == 0x7f; };
  const std::string enclosed = fmt::format("/{}/", text);
  return text.size() <= kMaxRevisionBytes && std::ranges::none_of(text, is_forbidden) &&
         text.find_first_of("\\~^:?*[") == std::string_view::npos && enclosed.find("//") == std::string::npos &&
         enclosed.find("/.") == std::string::npos;
}

RepoCache RepoCache::of(const std::string& repo_id, fs::path root) {
  if (root.empty()) root = expand_home(first_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}));
  if (root.empty()) root = hub_home() / "hub";
  return RepoCache(root / (std::string(kFolderPrefix) + replace_first(repo_id, "/", "--")));
}

fs::path RepoCache::ref_file(const std::string& revision) const {
  if (!is_revision(revision)) fail("\"{:.200}\" cannot name a branch, tag or commit; check --revision", revision);
  return folder_ / "refs" / revision;
}

fs::path RepoCache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

fs::path RepoCache::blob(const std::string& hash) const { return folder_ / "blobs" / hash; }

fs::path RepoCache::partial_blob(const std::string& hash) const { return blob(hash + ".incomplete"); }

fs::path RepoCache::lock_file(const std::string& hash) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / (hash + ".lock");
}

std::string RepoCache::repo_id() const {
  const std::string name = (folder_.has_filename() ? folder_ : folder_.parent_path()).filename().string();
  return name.starts_with(kFolderPrefix) ? replace_first(name.substr(kFolderPrefix.size()), "--", "/") : "";
}

std::string RepoCache::commit_of(const std::string& revision) const {
  if (is_hex(revision, 40)) return revision;
  const fs::path ref = ref_file(revision);
  if (!fs::is_regular_file(ref)) return "";
  std::string commit = trimmed(read_small_file(ref, 1024));
  if (!is_plain_name(commit)) fail("{} does not hold a commit id; delete it", ref.string());
  return commit;
}

std::vector<std::string> RepoCache::commits() const {
  std::vector<std::string> commits;
  if (!fs::is_directory(folder_ / "snapshots")) return commits;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_ / "snapshots")) {
    if (entry.is_directory()) commits.push_back(entry.path().filename().string());
  }
  std::ranges::sort(commits);
  return commits;
}

void RepoCache::set_ref(const std::string& revision, const std::string& commit) const {
  const fs::path ref = ref_file(revision);
  fs::create_directories(ref.parent_path());
  const fs::path draft = folder_ / fmt::format(".ref.{}", getpid());
  File file(draft, File::Mode::kAppend);
  file.clear();
  file.append(commit);
  fs::rename(draft, ref);
}

void RepoCache::link(const std::string& commit, const std::string& file, const std::string& hash) const {
  const fs::path name = snapshot(commit) / file;
  fs::create_directories(name.parent_path());
  if (fs::exists(name)) return;
  fs::remove(name);  // a link whose blob was deleted
  std::error_code no_symlinks;
  fs::create_symlink(blob(hash).lexically_relative(name.parent_path()), name, no_symlinks);
  if (no_symlinks) fs::rename(blob(hash), name);
}

bool RepoCache::is_absent(const std::string& commit, const std::string& file) const {
  return fs::exists(folder_ / ".no_exist" / commit / file);
}

void RepoCache::mark_absent(const std::string& commit, const std::string& file) const {
  fs::create_directories(folder_ / ".no_exist" / commit);
  const File marker(folder_ / ".no_exist" / commit / file, File::Mode::kAppend);
}

}  // namespace tandem
