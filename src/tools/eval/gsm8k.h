#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

struct Gsm8kOptions {
  std::filesystem::path data;  // a line like {"question": ..., "answer": ...} for each problem
  std::string url;             // of any server that has SGLang's /generate
  std::string api_key;
  int shots = 8;
  std::optional<int> questions;  // all by default
  int parallel = 64;
  int max_new_tokens = 512;
  bool json = false;
};

// The last run of digits, once commas are taken out, and without its leading zeros. SGLang's client scores so.
std::optional<std::string> last_number(std::string_view text);

// Prints the score to standard output. Throws Error for a bad file, or if any request fails.
void run_gsm8k(const Gsm8kOptions& options);

}  // namespace tandem
