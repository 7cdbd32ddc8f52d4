#include "checkpoint/model_files.h"

#include <fmt/format.h>

#include "checkpoint/gguf/gguf.h"
#include "checkpoint/safetensors/header.h"
#include "checkpoint/safetensors/safetensors.h"
#include "checkpoint/unmerged.h"

namespace tandem {

namespace fs = std::filesystem;

bool is_gguf(const fs::path& model) { return fs::is_regular_file(model); }

bool has_safetensors(const fs::path& folder) {
  return fs::exists(folder / kSingleWeightsFile) || fs::exists(folder / kWeightsIndexFile);
}

bool has_tokenizer(const fs::path& model) {
  if (is_gguf(model)) return Gguf(model).metadata().has("tokenizer.ggml.tokens");
  return fs::exists(model / "tokenizer.json") || fs::exists(model / "tiktoken.model");
}

Config text_model_config(const Config& config) {
  if (!config.has_section("text_config")) return config;
  const Config text = config.section("text_config");
  return config.updated(text.only(fmt::format("{}", fmt::join(text.keys(), " "))))
      .updated(config.only("architectures model_type quantization_config tie_word_embeddings"));
}

Config load_model_config(const fs::path& folder) {
  const Config config = text_model_config(Config::load(folder / "config.json"));
  const fs::path modelopt = folder / "hf_quant_config.json";
  return fs::exists(modelopt) ? config.with_section("hf_quant_config", Config::load(modelopt)) : config;
}

Config load_generation_config(const fs::path& model) {
  if (is_gguf(model)) return Gguf(model).generation_config();
  const fs::path file = model / "generation_config.json";
  return fs::exists(file) ? Config::load(file) : Config::parse("{}", file.string());
}

std::unique_ptr<Checkpoint> open_weights(const fs::path& model) {
  if (is_gguf(model)) return std::make_unique<Gguf>(model);
  if (!has_safetensors(model)) {
    if (auto experts = open_unmerged_experts(model)) return experts;
  }
  return open_safetensors(model);
}

}  // namespace tandem
