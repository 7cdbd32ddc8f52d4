#include "chat/templates/python_text.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <cstdint>

#include "tokenizer/utf8.h"

namespace tandem {
namespace {

bool is_stripped(std::string_view character, std::optional<std::string_view> characters) {
  if (characters) return characters->find(character) != std::string_view::npos;
  const char32_t code = utf8::first(character).code;
  return utf8::is_space(code) || (code >= 0x1C && code <= 0x1F);
}

bool is_printable(char32_t code) {
  const char category = utf8proc_category_string(static_cast<int32_t>(code))[0];
  return code == ' ' || (category != 'C' && category != 'Z');
}

std::string escape(uint32_t code) {
  if (code == '\t') return "\\t";
  if (code == '\n') return "\\n";
  if (code == '\r') return "\\r";
  if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

}  // namespace

std::string python_float(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

std::string python_repr(std::string_view text) {
  const auto holds = [&](char c) { return text.find(c) != std::string_view::npos; };
  const char quote = holds('\'') && !holds('"') ? '"' : '\'';
  std::string repr(1, quote);
  while (!text.empty()) {
    const auto [code, size] = utf8::first(text);
    if (text[0] == quote || text[0] == '\\') repr += '\\';
    repr += is_printable(code) ? text.substr(0, size) : escape(code);
    text.remove_prefix(size);
  }
  return repr + quote;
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
