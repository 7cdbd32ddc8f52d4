#include "chat/parsers/lenient_json.h"

#include <fmt/core.h>

#include <cctype>
#include <nlohmann/json.hpp>
#include <utility>

namespace tandem {
namespace {

constexpr std::string_view kJsonBlanks = " \t\r\n";

bool is_literal_byte(char c) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '-' || c == '+' || c == '.';
}

}  // namespace

LenientJson::Status LenientJson::push(char c, std::string& json) {
  if (in_string()) return push_in_string(c, json);
  if (!literal_.empty()) {
    if (is_literal_byte(c)) {
      literal_ += c;
      return Status::kMore;
    }
    if (!end_literal(json)) return Status::kInvalid;
    if (closers_.empty()) return Status::kEndedBefore;
  }
  if (kJsonBlanks.find(c) != std::string_view::npos) {
    if (!closers_.empty()) (comma_.empty() ? json : comma_) += c;
    return Status::kMore;
  }
  if (may_close_ && closers_.ends_with(c)) {
    comma_.clear();
    closers_.pop_back();
    json += c;
    return end_value();
  }
  if (expected_ == Expected::kComma) {
    if (c != ',') return Status::kInvalid;
    comma_ = c;
    expected_ = closers_.ends_with('}') ? Expected::kKey : Expected::kValue;
    return Status::kMore;
  }
  if (expected_ == Expected::kColon) {
    if (c != ':') return Status::kInvalid;
    json += c;
    expected_ = Expected::kValue;
    return Status::kMore;
  }
  return start_value(c, json);
}

LenientJson::Status LenientJson::start_value(char c, std::string& json) {
  json += std::exchange(comma_, {});
  may_close_ = c == '{' || c == '[';
  if (c == '"' || c == '\'') {
    quote_ = c;
    json += '"';
    return Status::kMore;
  }
  if (expected_ == Expected::kKey) return Status::kInvalid;
  if (!may_close_) {
    literal_ = c;
    return is_literal_byte(c) ? Status::kMore : Status::kInvalid;
  }
  json += c;
  closers_ += c == '{' ? '}' : ']';
  expected_ = c == '{' ? Expected::kKey : Expected::kValue;
  return closers_.size() > kMaxArgumentNesting ? Status::kInvalid : Status::kMore;
}

LenientJson::Status LenientJson::push_in_string(char c, std::string& json) {
  if (std::exchange(escaped_, false)) {
    if (c != '\'') json += '\\';
    json += c;
  } else if (c == '\\') {
    escaped_ = true;
  } else if (c != quote_) {
    json += escape_json({&c, 1});
  } else {
    json += '"';
    quote_ = '\0';
    if (expected_ != Expected::kKey) return end_value();
    expected_ = Expected::kColon;
  }
  return Status::kMore;
}

bool LenientJson::end_literal(std::string& json) {
  std::string literal = std::exchange(literal_, {});
  if (literal == "None") literal = "null";
  if (literal == "True") literal = "true";
  if (literal == "False") literal = "false";
  json += literal;
  end_value();
  const bool is_number = literal[0] == '-' || (literal[0] >= '0' && literal[0] <= '9');
  return is_number || literal == "null" || literal == "true" || literal == "false";
}

LenientJson::Status LenientJson::end_value() {
  expected_ = Expected::kComma;
  may_close_ = true;
  return closers_.empty() ? Status::kEnded : Status::kMore;
}

bool LenientJson::add_last_brace(std::string& json) {
  if (closers_ != "}" || (literal_.empty() && expected_ != Expected::kComma)) return false;
  return push('}', json) == Status::kEnded;
}

std::optional<std::string> mend_json(std::string_view text) {
  LenientJson reader;
  std::string json;
  auto status = LenientJson::Status::kMore;
  size_t read = 0;
  while (read < text.size() && status == LenientJson::Status::kMore) status = reader.push(text[read++], json);
  const bool whole =
      status == LenientJson::Status::kEnded && text.find_first_not_of(kJsonBlanks, read) == std::string_view::npos;
  if (!whole || json.starts_with('"') || !is_valid_json(json)) return std::nullopt;
  return json;
}

std::string escape_json(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      escaped.append({'\\', c});
    } else if (c == '\n' || c == '\t') {
      escaped += c == '\n' ? "\\n" : "\\t";
    } else if (static_cast<unsigned char>(c) < ' ') {
      escaped += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      escaped += c;
    }
  }
  return escaped;
}

bool is_valid_json(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size() && depth <= kMaxArgumentNesting; ++i) {
    if (text[i] == '\0') return false;  // the parser would stop there
    if (text[i] == '"') in_string = !in_string;
    if (in_string) {
      if (text[i] == '\\') ++i;
    } else {
      depth += text[i] == '{' || text[i] == '[' ? 1 : text[i] == '}' || text[i] == ']' ? -1 : 0;
    }
  }
  return depth == 0 && !text.starts_with("\xef") && nlohmann::json::accept(text);  // it would skip a byte order mark
}

}  // namespace tandem
