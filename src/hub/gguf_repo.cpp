#include "hub/gguf_repo.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "checkpoint/safetensors/header.h"
#include "hub/download.h"
#include "hub/headers.h"

namespace tandem {

namespace fs = std::filesystem;

GgufRepo::GgufRepo(const std::string& repo_id, HubOptions options)
    : repo_id_(repo_id),
      options_(std::move(options)),
      cache_(RepoCache::of(repo_id, options_.cache)),
      pinned_commit_(options_.revision.empty() ? "" : cache_.commit_of(options_.revision)) {}

// A GGUF needs no other file, so without a revision it may come from any snapshot. That of refs/main is the first.
std::vector<fs::path> GgufRepo::snapshots() const {
  std::vector<fs::path> folders;
  if (const std::string commit = cache_.commit_of(options_.revision_or_main()); !commit.empty())
    folders.push_back(cache_.snapshot(commit));
  if (!options_.revision.empty()) return folders;
  for (const std::string& commit : cache_.commits()) folders.push_back(cache_.snapshot(commit));
  return folders;
}

std::optional<fs::path> GgufRepo::find_cached(const std::string& name, bool loosely) const {
  for (const fs::path& folder : snapshots()) {
    const std::vector<GgufVariant> variants = gguf_variants_in(folder);
    const GgufVariant* variant = find_variant(variants, name, loosely);
    const auto is_there = [&](const std::string& file) { return fs::exists(folder / file); };
    if (variant != nullptr && std::ranges::all_of(variant->files, is_there)) return folder / variant->files.front();
  }
  return std::nullopt;
}

const GgufRepo::Listing& GgufRepo::listing() {
  if (listing_) return *listing_;
  Listing found;
  if (is_offline()) {
    for (const fs::path& folder : snapshots()) {
      for (const GgufVariant& variant : gguf_variants_in(folder)) {
        for (const std::string& file : variant.files) {
          if (fs::exists(folder / file)) found.sizes.emplace(file, fs::file_size(folder / file));
        }
      }
    }
  } else {
    found.sizes = HubClient(repo_id_, options_.revision_or_main()).list_files(pinned_commit_);
  }
  std::vector<std::string> paths;
  paths.reserve(found.sizes.size());
  for (const auto& [path, bytes] : found.sizes) paths.push_back(path);
  found.variants = gguf_variants(paths);
  return listing_.emplace(std::move(found));
}

std::vector<GgufVariant> GgufRepo::variants() {
  const Listing& all = listing();
  const bool has_safetensors = all.sizes.contains(kSingleWeightsFile) || all.sizes.contains(kWeightsIndexFile);
  return has_safetensors ? std::vector<GgufVariant>() : all.variants;
}

uint64_t GgufRepo::bytes_of(const GgufVariant& variant) {
  uint64_t bytes = 0;
  for (const std::string& file : variant.files) bytes += listing().sizes.contains(file) ? listing().sizes.at(file) : 0;
  return bytes;
}

std::string GgufRepo::how_to_choose() {
  constexpr size_t kMostShown = 40;
  std::vector<std::string_view> names;
  for (const GgufVariant& variant : listing().variants) names.push_back(variant.name);
  if (names.empty()) return "it has no GGUF model, so leave out the colon and what follows";
  return fmt::format("pass {}:NAME with one of {}{}. `tandem plan --model {}` compares them", repo_id_,
                     fmt::join(std::span(names).first(std::min(names.size(), kMostShown)), ", "),
                     names.size() > kMostShown ? " or others" : "", repo_id_);
}

const GgufVariant& GgufRepo::choose(const std::string& name) {
  if (is_offline()) {
    fail("{}:{} is not whole in {}, and HF_HUB_OFFLINE forbids a download; unset that", repo_id_, name,
         cache_.folder().string());
  }
  const GgufVariant* variant = find_variant(listing().variants, name, /*loosely=*/true);
  if (variant == nullptr) fail("{} has no single GGUF model named {:.100}; {}", repo_id_, name, how_to_choose());
  return *variant;
}

RemoteFile GgufRepo::require(const std::string& commit, const std::string& file) const {
  FileLookup found = HubClient(repo_id_, options_.revision_or_main()).look_up(commit, file);
  if (!found.file) fail("{} lacks {}, so that model is not whole; choose another, or try again later", repo_id_, file);
  return *std::move(found.file);
}

fs::path GgufRepo::fetch(const std::string& name) {
  // What only ends so may not be what the hub has under this very name.
  if (auto cached = find_cached(name, /*loosely=*/is_offline())) return *cached;
  const GgufVariant& variant = choose(name);
  if (auto cached = find_cached(variant.files.front(), /*loosely=*/false)) return *cached;
  std::vector<RemoteFile> files;
  files.reserve(variant.files.size());
  for (const std::string& file : variant.files)
    files.push_back(require(files.empty() ? pinned_commit_ : files.front().commit, file));
  const std::string revision = options_.revision_or_main();
  if (cache_.commit_of(revision).empty()) cache_.set_ref(revision, files.front().commit);
  download(HubClient(repo_id_, revision), cache_, files);
  return cache_.snapshot(files.front().commit) / files.front().name;
}

std::unique_ptr<Gguf> GgufRepo::open_headers(const std::string& name) {
  if (const auto cached = find_cached(name, /*loosely=*/is_offline())) return std::make_unique<Gguf>(*cached);
  const GgufVariant& variant = choose(name);
  const std::string commit = require(pinned_commit_, variant.files.front()).commit;
  const HubClient hub(repo_id_, options_.revision_or_main());
  std::vector<std::unique_ptr<ByteSource>> parts;
  parts.reserve(variant.files.size());
  for (const std::string& file : variant.files) parts.push_back(open_hub_file(hub, commit, file));
  return std::make_unique<Gguf>(repo_id_ + ":" + variant.name, std::move(parts));
}

}  // namespace tandem
