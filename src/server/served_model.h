#pragma once

#include <ctime>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "engine/generator.h"
#include "text/chat_format.h"
#include "text/tokenizer.h"

namespace tandem::server {

// All that the protocols know about what they serve.
struct ServedModel {
  std::string name;
  std::string model_path;
  std::string tokenizer_path;
  std::time_t created = std::time(nullptr);

  std::optional<Tokenizer> tokenizer;       // dummy weights may come without one
  std::unique_ptr<ChatFormat> chat_format;  // null for a base model
  SamplingParams chat_defaults;
  bool auto_truncate = false;
  bool report_cache = false;

  std::unique_ptr<Generator> generator;

  // Throws BadRequest if there is none.
  [[nodiscard]] const Tokenizer& require_tokenizer() const;

  // Empty without a tokenizer.
  [[nodiscard]] std::string_view token_bytes(int32_t token) const;
};

// The sampling that a folder's generation_config.json recommends. Throws Error for a value out of range.
SamplingParams load_sampling_defaults(const std::filesystem::path& folder);

}  // namespace tandem::server
