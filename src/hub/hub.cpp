#include "hub/hub.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "checkpoint/model_files.h"
#include "checkpoint/safetensors/header.h"
#include "hub/at_once.h"
#include "hub/cache.h"
#include "hub/client.h"
#include "hub/download.h"
#include "hub/gguf_repo.h"
#include "hub/headers.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr std::array kDefaultModels{"ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMoE-1B-7B-0924-Instruct",
                                    "HuggingFaceTB/SmolLM2-135M-Instruct"};

// Fetched wherever the repository has them.
constexpr std::array kSmallFiles{"config.json",           "generation_config.json",  "tokenizer.json",
                                 "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
                                 "hf_quant_config.json",  "tiktoken.model"};

// A model that is usable as it is cached does not wait out the hub's whole window for files that may not exist.
constexpr std::chrono::seconds kPatienceWhenCached{30};

bool is_repo_id(std::string_view text) {
  const size_t slash = text.find('/');
  return slash != std::string_view::npos && is_plain_name(text.substr(0, slash)) &&
         is_plain_name(text.substr(slash + 1)) && text.find("--") == std::string_view::npos;
}

std::optional<fs::path> gguf_in_place_of_files(const fs::path& folder, ModelFiles needed) {
  const bool has_files = needed == ModelFiles::kAll      ? has_safetensors(folder)
                         : needed == ModelFiles::kConfig ? fs::exists(folder / "config.json")
                                                         : has_tokenizer(folder);
  return has_files ? std::nullopt : find_gguf(folder);
}

// A repository lacks its config or its safetensors weights, as one of GGUF models does.
class NotPublished : public Error {
 public:
  using Error::Error;
};

// Completes one snapshot of a repository. A cached commit is kept even if the hub has moved on, so files of two
// revisions never mix.
class Snapshot {
 public:
  Snapshot(std::string repo_id, ModelFiles needed, const HubOptions& options)
      : repo_id_(std::move(repo_id)),
        revision_(options.revision_or_main()),
        needed_(needed),
        key_file_(needed == ModelFiles::kTokenizer ? "tokenizer.json" : "config.json"),
        cache_(RepoCache::of(repo_id_, options.cache)),
        commit_(cache_.commit_of(revision_)) {}

  fs::path complete() {
    if (const auto gguf = cached_gguf()) return *gguf;
    const std::string missing = first_missing();
    if (is_offline()) {
      if (!missing.empty()) {
        fail(
            "{} is not a folder here, its {} is not in {}, and HF_HUB_OFFLINE forbids a download; unset that, or pass "
            "a model's folder",
            repo_id_, at_revision(missing), cache_.folder().string());
      }
    } else if (missing.empty()) {
      try_small_files();
    } else {
      fetch_all();
    }
    return cache_.snapshot(commit_);
  }

  std::unique_ptr<Checkpoint> open_headers() {
    if (cached_gguf() || first_missing().empty() || is_offline()) return open_weights(complete());
    const HubClient hub(repo_id_, revision_);
    if (commit_.empty()) {  // converted experts may come without a config
      commit_ = hub.look_up(commit_, kWeightsIndexFile).file.value_or(RemoteFile{}).commit;
      if (commit_.empty()) commit_ = require(hub, kSingleWeightsFile).commit;
    }
    fetch_if_published(hub, kWeightsIndexFile);
    if (!has(kWeightsIndexFile)) return open_hub_headers(hub, commit_, {kSingleWeightsFile});
    std::vector<std::string> shards;
    for (const auto& [shard, tensors] : read_safetensors_index(cache_.snapshot(commit_) / kWeightsIndexFile))
      shards.push_back(shard);
    return open_hub_headers(hub, commit_, shards);
  }

 private:
  [[nodiscard]] std::string at_revision(const std::string& file) const {
    return revision_ == "main" ? file : fmt::format("{} of revision {}", file, revision_);
  }

  [[nodiscard]] std::optional<fs::path> cached_gguf() const {
    if (commit_.empty() || !fs::is_directory(cache_.snapshot(commit_))) return std::nullopt;
    const fs::path folder = cache_.snapshot(commit_);
    // Where there are several, or only some parts of one, the list of variants decides.
    const std::vector<GgufVariant> models = gguf_variants_in(folder);
    const auto is_there = [&](const std::string& file) { return has(file); };
    if (!is_offline() && (models.size() != 1 || !std::ranges::all_of(models[0].files, is_there))) return std::nullopt;
    return gguf_in_place_of_files(folder, needed_);
  }

  [[nodiscard]] bool has(const std::string& file) const {
    return !commit_.empty() && fs::exists(cache_.snapshot(commit_) / file);
  }

  [[nodiscard]] std::vector<std::string> missing_weights() const {
    if (needed_ != ModelFiles::kAll || has(kSingleWeightsFile)) return {};
    if (!has(kWeightsIndexFile)) return {kSingleWeightsFile};
    std::vector<std::string> missing;
    for (const auto& [shard, tensors] : read_safetensors_index(cache_.snapshot(commit_) / kWeightsIndexFile)) {
      if (!has(shard)) missing.push_back(shard);
    }
    return missing;
  }

  // Empty if the snapshot can be used as it is.
  [[nodiscard]] std::string first_missing() const {
    if (!has(key_file_)) return key_file_;
    const std::vector<std::string> weights = missing_weights();
    return weights.empty() ? "" : weights.front();
  }

  [[nodiscard]] RemoteFile require(const HubClient& hub, const std::string& file) const {
    FileLookup found = hub.look_up(commit_, file);
    if (found.file) return *std::move(found.file);
    if (file == kSingleWeightsFile) {
      fail<NotPublished>("{} has neither {} nor {}; use a safetensors release, or download a GGUF and pass its path",
                         repo_id_, file, kWeightsIndexFile);
    }
    fail<NotPublished>(
        "{} is not a folder here, and the hub has no {} for it; check the name, or download a GGUF and pass its path",
        repo_id_, at_revision(file));
  }

  void fetch_if_published(const HubClient& hub, const std::string& file) const {
    if (has(file) || cache_.is_absent(commit_, file)) return;
    const FileLookup found = hub.look_up(commit_, file);
    if (found.file) download(hub, cache_, {*found.file});
    if (found.surely_absent) cache_.mark_absent(commit_, file);
  }

  // Another tool may have cached only some of them.
  void try_small_files() const {
    try {
      const HubClient hub(repo_id_, revision_, kPatienceWhenCached);
      for (const char* file : kSmallFiles) fetch_if_published(hub, file);
    } catch (const std::runtime_error& error) {
      log::warning("using {} as it is cached (HF_HUB_OFFLINE=1 skips this check): {}", repo_id_, error.what());
    }
  }

  // Weights come last, so that a snapshot that has them has everything.
  void fetch_all() {
    const HubClient hub(repo_id_, revision_);
    if (!has(key_file_)) {
      const RemoteFile first = require(hub, key_file_);
      download(hub, cache_, {first});
      if (commit_.empty()) cache_.set_ref(revision_, first.commit);
      commit_ = first.commit;
    }
    for (const char* file : kSmallFiles) fetch_if_published(hub, file);
    if (missing_weights().empty()) return;
    fetch_if_published(hub, kWeightsIndexFile);
    std::vector<RemoteFile> weights;
    for (const std::string& file : missing_weights()) weights.push_back(require(hub, file));
    download(hub, cache_, weights);
  }

  std::string repo_id_;
  std::string revision_;
  ModelFiles needed_;
  std::string key_file_;  // the one small file that must exist
  RepoCache cache_;
  std::string commit_;  // empty until the hub or the cache names one
};

bool is_cache_folder(const fs::path& folder) {
  std::error_code unreadable;  // is reported by whoever opens it
  return !fs::exists(folder / "config.json", unreadable) && fs::is_directory(folder / "snapshots", unreadable);
}

// The repo id and the name in org/repo:NAME.
std::optional<std::pair<std::string, std::string>> as_named_gguf(const std::string& model) {
  const size_t colon = model.find(':');
  std::error_code unreadable;
  if (colon == std::string::npos || !is_repo_id(model.substr(0, colon)) || fs::exists(model, unreadable))
    return std::nullopt;
  return std::pair(model.substr(0, colon), model.substr(colon + 1));
}

// Its repo id where it has one.
std::string identity_of(const std::string& model) {
  if (const auto named = as_named_gguf(model)) return named->first;
  const std::string repo_id = is_cache_folder(model) ? RepoCache(model).repo_id() : "";
  return repo_id.empty() ? model : repo_id;
}

ResolvedModel resolve_cache_folder(const std::string& folder, const HubOptions& options) {
  const RepoCache cache(folder);
  const std::string revision = options.revision_or_main();
  std::string commit = cache.commit_of(revision);
  if (commit.empty() && revision == "main" && cache.commits().size() == 1) commit = cache.commits().front();
  if (commit.empty()) {
    fail("{} has no refs/{} to choose a revision; pass one of the folders in its snapshots/", folder, revision);
  }
  if (!fs::is_directory(cache.snapshot(commit))) {
    fail("{} is missing, though {} names it; finish the download, or pass another snapshot's folder",
         cache.snapshot(commit).string(), commit == revision ? "--revision" : "refs/" + revision);
  }
  return {identity_of(folder), cache.snapshot(commit)};
}

// None if the hub, or a mirror of it, does not list the repository's files.
std::vector<GgufVariant> variants_if_listed(GgufRepo& repo) try { return repo.variants(); } catch (const Error&) {
  return {};
}

fs::path resolve_repo(const std::string& repo_id, ModelFiles needed, const HubOptions& options) try {
  return Snapshot(repo_id, needed, options).complete();
} catch (const NotPublished&) {
  GgufRepo repo(repo_id, options);
  const std::vector<GgufVariant> variants = variants_if_listed(repo);
  if (variants.empty()) throw;
  if (variants.size() > 1) fail("{} has {} GGUF models; {}", repo_id, variants.size(), repo.how_to_choose());
  return repo.fetch(variants.front().name);
}

}  // namespace

ResolvedModel resolve_model(const std::string& model, ModelFiles needed, const HubOptions& options) {
  try {
    if (fs::is_directory(model)) {
      ResolvedModel found = is_cache_folder(model) ? resolve_cache_folder(model, options) : ResolvedModel{model, model};
      found.path = gguf_in_place_of_files(found.path, needed).value_or(found.path);
      return found;
    }
    if (fs::exists(model)) {
      if (model.ends_with(".gguf") || File(model).read_text(0, std::min<uintmax_t>(4, fs::file_size(model))) == "GGUF")
        return {model, model};
      fail("{} is a file, but no GGUF; pass the folder that holds config.json and safetensors weights", model);
    }
    if (const auto named = as_named_gguf(model)) return {model, GgufRepo(named->first, options).fetch(named->second)};
    if (!is_repo_id(model)) fail("\"{}\" is neither a path nor a repo id such as {}", model, kDefaultModels[0]);
    return {model, resolve_repo(model, needed, options)};
  } catch (const fs::filesystem_error& error) {
    fail("cannot use {} ({}); check its permissions, or name another cache with --download-dir or HF_HUB_CACHE",
         error.path1().string(), error.code().message());
  }
}

std::unique_ptr<Checkpoint> open_headers(const std::string& model, const HubOptions& options) {
  if (const auto named = as_named_gguf(model)) return GgufRepo(named->first, options).open_headers(named->second);
  if (fs::exists(model) || !is_repo_id(model))
    return open_weights(resolve_model(model, ModelFiles::kAll, options).path);
  return Snapshot(model, ModelFiles::kAll, options).open_headers();
}

std::vector<GgufOffer> survey_ggufs(const std::string& model, const HubOptions& options) {
  constexpr size_t kAtOnce = 6;
  const auto named = as_named_gguf(model);
  if (!named && (!has_revisions(model) || fs::exists(model))) return {};
  GgufRepo repo(named ? named->first : model, options);
  std::vector<GgufOffer> offers;
  if (named) {
    offers.push_back({.model = model, .headers = repo.open_headers(named->second)});
    return offers;
  }
  const RepoCache cache = RepoCache::of(model, options.cache);
  const std::string commit = cache.commit_of(options.revision_or_main());
  if (!commit.empty() && has_safetensors(cache.snapshot(commit))) return {};
  const std::vector<GgufVariant> variants = variants_if_listed(repo);
  offers.resize(variants.size());
  for_each_at_once(variants.size(), kAtOnce, [&](size_t index) {
    GgufOffer& offer = offers[index];
    offer = {model + ":" + variants[index].name, repo.bytes_of(variants[index])};
    try {
      offer.headers = repo.open_headers(variants[index].name);
    } catch (const Error& error) {
      offer.problem = error.what();
    }
  });
  std::ranges::stable_sort(offers, {}, &GgufOffer::bytes);
  return offers;
}

bool has_revisions(const std::string& model) {
  std::error_code unreadable;
  return is_cache_folder(model) || as_named_gguf(model) || (is_repo_id(model) && !fs::exists(model, unreadable));
}

HubOptions options_beside(const std::string& model, const std::string& other, HubOptions options) {
  if (identity_of(other) != identity_of(model)) options.revision.clear();
  return options;
}

ResolvedModel resolve_default_model(ModelFiles needed, const HubOptions& options) {
  for (const char* repo_id : kDefaultModels) {
    try {
      return resolve_model(repo_id, needed, options);
    } catch (const Error& error) {
      log::warning("{}", error.what());
    }
  }
  fail("none of the {} default models could be downloaded; pass --model with a model's folder", kDefaultModels.size());
}

}  // namespace tandem
