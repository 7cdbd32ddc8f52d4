#pragma once

#include <filesystem>

#include "tokenizer/files.h"

// A model's tokenizer, from whichever it has: tokenizer.json, Kimi's tiktoken.model, or a GGUF's metadata.
namespace tandem {

// The file that holds the vocabulary, for messages.
std::filesystem::path vocabulary_file(const std::filesystem::path& model);

TokenizerFile load_vocabulary(const std::filesystem::path& model);
TokenizerConfig load_tokenizer_config(const std::filesystem::path& model);

}  // namespace tandem
