#include "base/json.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"

namespace tandem {
namespace {

constexpr int kMaxDepth = 64;

// Where the string that opens at `quote` closes.
size_t closing_quote(std::string_view text, size_t quote) {
  size_t at = quote + 1;
  while (at < text.size() && text[at] != '"') at += text[at] == '\\' ? 2 : 1;
  return at;
}

std::string_view non_finite_prefix(std::string_view text) {
  for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
    if (text.starts_with(word)) return word;
  }
  return {};
}

std::string to_strict_json(std::string_view text, std::string_view file) {
  std::string strict;
  size_t copied = 0;
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') {
      at = closing_quote(text, at);
    } else if (c == '{' || c == '[') {
      if (++depth > kMaxDepth) fail("{} is nested more than {} deep; check that it is the right file", file, kMaxDepth);
    } else if (c == '}' || c == ']') {
      --depth;
    } else if (c == 'N' || c == 'I' || c == '-') {
      const std::string_view word = non_finite_prefix(text.substr(at));
      if (word.empty()) continue;
      strict.append(text.substr(copied, at - copied)).append("\"").append(word).append("\"");
      copied = at + word.size();
      at = copied - 1;
    }
  }
  return strict.append(text.substr(copied));
}

// The parser's message, less its error number and the token that it quotes, which can be as long as the file.
std::string_view reason_of(const nlohmann::json::exception& error) {
  std::string_view reason = error.what();
  reason.remove_prefix(reason.find("] ") + 2);
  return reason.substr(0, std::min<size_t>(reason.find("; last read"), 200));
}

}  // namespace

nlohmann::json parse_json_object(std::string_view text, std::string_view file) {
  refuse_lfs_pointer(text, file);
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) fail("{} is UTF-16; save it as UTF-8", file);
  nlohmann::json value;
  try {
    value = nlohmann::json::parse(to_strict_json(text, file));
  } catch (const nlohmann::json::exception& error) {
    fail("{} is not valid JSON ({}); repair it or download it again", file, reason_of(error));
  }
  if (!value.is_object()) fail("{} must hold a JSON object, but holds {}", file, json_excerpt(value));
  return value;
}

std::string json_excerpt(const nlohmann::json& value, size_t max_length) {
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  return text.size() <= max_length ? text : text.substr(0, max_length) + "...";
}

}  // namespace tandem
