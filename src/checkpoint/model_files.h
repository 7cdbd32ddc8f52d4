#pragma once

// Opens what is at a model's path: a folder as its publisher lays it out, or a GGUF file.

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"

namespace tandem {

bool is_gguf(const std::filesystem::path& model);
bool has_safetensors(const std::filesystem::path& folder);
bool has_tokenizer(const std::filesystem::path& model);

// A model that also takes images has its sizes under text_config. This merges them into the top level.
Config text_model_config(const Config& config);
// A folder's config.json, merged in that way, and with ModelOpt's hf_quant_config.json, if there is one, as its section
// hf_quant_config.
Config load_model_config(const std::filesystem::path& folder);
// generation_config.json; empty without one.
Config load_generation_config(const std::filesystem::path& model);

std::unique_ptr<Checkpoint> open_weights(const std::filesystem::path& model);

}  // namespace tandem
