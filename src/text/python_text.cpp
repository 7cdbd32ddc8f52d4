#include "text/python_text.h"

#include <fmt/core.h>

#include "text/utf8.h"

namespace tandem {
namespace {

bool is_stripped(std::string_view character, std::optional<std::string_view> characters) {
  if (characters) return characters->find(character) != std::string_view::npos;
  const char32_t code = utf8::first(character).code;
  return utf8::is_space(code) || (code >= 0x1C && code <= 0x1F);
}

}  // namespace

std::string python_float(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

std::string_view python_lstrip(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty()) {
    const size_t size = utf8::first(text).size;
    if (!is_stripped(text.substr(0, size), characters)) break;
    text.remove_prefix(size);
  }
  return text;
}

std::string_view python_rstrip(std::string_view text, std::optional<std::string_view> characters) {
  while (!text.empty()) {
    const size_t size = utf8::last(text).size;
    if (!is_stripped(text.substr(text.size() - size), characters)) break;
    text.remove_suffix(size);
  }
  return text;
}

}  // namespace tandem
