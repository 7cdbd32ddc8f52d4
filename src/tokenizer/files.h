#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/pre_tokenizer.h"

// The readers throw an Error that names the file, and whatever in it is damaged or not supported.
namespace tandem {

inline constexpr uint64_t kMaxTokenizerFileBytes = 256'000'000;
inline constexpr int64_t kMaxTokenId = (1 << 22) - 1;
inline constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// What tokenizer.json says.
struct TokenizerFile {
  bool nfc = false;
  std::vector<SplitStep> steps;
  BpeModel model;
  std::vector<AddedToken> added_tokens;
  std::vector<int32_t> prefix;  // the post-processor's tokens before the text
  std::vector<int32_t> suffix;
};

// What tokenizer_config.json says.
struct TokenizerConfig {
  std::map<std::string, std::string> named_tokens;    // "eos_token" and the like, to their text
  std::map<std::string, std::string> chat_templates;  // by name; a lone one is "default"
  std::vector<AddedToken> added_tokens;
  bool adds_bos = false;  // before a raw prompt, whatever the post-processor says
};

TokenizerFile read_tokenizer_file(const std::filesystem::path& file);

// Empty if there is no such file.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& file);

}  // namespace tandem
