#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/gguf.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "hub/options.h"

namespace tandem {

// The GGUF models of one repository, each of which is named as org/repo:Q4_K_M. The hub is asked for its list of files
// once, and only for a model that is not whole in the cache.
class GgufRepo {
 public:
  GgufRepo(const std::string& repo_id, HubOptions options);

  // Offline, those in the cache. None if the repository has safetensors weights, which then are the model.
  std::vector<GgufVariant> variants();
  uint64_t bytes_of(const GgufVariant& variant);
  // A sentence that says how to choose among the variants.
  std::string how_to_choose();

  // The first of its files, once all are in the cache.
  std::filesystem::path fetch(const std::string& name);
  // Downloads nothing. Safe from many threads at once after variants().
  std::unique_ptr<Gguf> open_headers(const std::string& name);

 private:
  struct Listing {
    std::map<std::string, uint64_t> sizes;
    std::vector<GgufVariant> variants;
  };

  [[nodiscard]] std::vector<std::filesystem::path> snapshots() const;
  [[nodiscard]] std::optional<std::filesystem::path> find_cached(const std::string& name, bool loosely) const;
  const Listing& listing();
  const GgufVariant& choose(const std::string& name);
  [[nodiscard]] RemoteFile require(const std::string& commit, const std::string& file) const;

  std::string repo_id_;
  HubOptions options_;
  RepoCache cache_;
  // Of the cached revision, if the user named one. Otherwise main is asked afresh, as variants are added over time.
  std::string pinned_commit_;
  std::optional<Listing> listing_;
};

}  // namespace tandem
