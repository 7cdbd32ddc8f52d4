#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/gguf/gguf.h"
#include "hub/options.h"

namespace tandem {

// Which of a repository's files a caller will read.
enum class ModelFiles : uint8_t {
  kAll,        // config, tokenizer and weights
  kConfig,     // config.json, and the tokenizer if it can be had: enough for dummy weights
  kTokenizer,  // the tokenizer and chat template
};

struct ResolvedModel {
  std::string name;            // the repo id, or a path as it was given
  std::filesystem::path path;  // a folder, or a GGUF file
};

// `model` is a folder, a GGUF file, a `models--org--name` cache folder, a repo id, or one of a repository's GGUF models
// as org/repo:Q4_K_M. The last two are looked up in the Hugging Face cache, and what is missing there is downloaded
// into it. Reads the HF_* variables that Python tools read. A folder or repository that lacks the published files
// stands for the one GGUF model in it.
ResolvedModel resolve_model(const std::string& model, ModelFiles needed, const HubOptions& options = {});

// The tensors of a model as resolve_model() names it, for planning. Those of a repository that is not in the cache
// come from the hub, which is asked for headers alone. Throws Error if they cannot be had.
std::unique_ptr<Checkpoint> open_headers(const std::string& model, const HubOptions& options = {});

// One of a repository's GGUF models, of which only the headers have been read.
struct GgufOffer {
  std::string model;  // org/repo:NAME
  uint64_t bytes = 0;
  std::unique_ptr<Gguf> headers;
  std::string problem;  // in place of them
};

// The one that `model` names or, for a repository without safetensors weights, all that it has, the smallest first.
// None for any other kind of model.
std::vector<GgufOffer> survey_ggufs(const std::string& model, const HubOptions& options = {});

// A repo id or a cache folder has them. A plain folder or a file is read as it is, whatever the revision.
bool has_revisions(const std::string& model);

// The options for a second source, such as the experts' or the tokenizer's. The model's revision holds for it only if
// it is the same repository.
HubOptions options_beside(const std::string& model, const std::string& other, HubOptions options);

// The first of a short list of small chat models that is cached or downloads.
ResolvedModel resolve_default_model(ModelFiles needed, const HubOptions& options = {});

}  // namespace tandem
