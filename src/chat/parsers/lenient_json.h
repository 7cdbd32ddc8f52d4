#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

inline constexpr int kMaxArgumentNesting = 32;

// Copies one JSON value byte by byte, and mends the slips that have only one reading: single quotes, Python's literals,
// trailing commas, and raw control characters in strings. Valid JSON is copied unchanged. Numbers and escapes are not
// checked, so the copy still needs is_valid_json().
class LenientJson {
 public:
  // kEndedBefore: the value was a number or a literal, and the byte is no part of it.
  enum class Status : uint8_t { kMore, kEnded, kEndedBefore, kInvalid };

  // Appends to `json`, which is never shortened.
  Status push(char c, std::string& json);
  // Ends an object that lacks only its last brace. False if it lacks more.
  bool add_last_brace(std::string& json);

  [[nodiscard]] bool in_string() const { return quote_ != '\0'; }

 private:
  enum class Expected : uint8_t { kValue, kKey, kColon, kComma };

  Status push_in_string(char c, std::string& json);
  Status start_value(char c, std::string& json);
  bool end_literal(std::string& json);
  Status end_value();

  Expected expected_ = Expected::kValue;
  std::string closers_;  // of the open objects and arrays
  bool may_close_ = false;
  std::string comma_;  // with the white space after it, until a value shows that it is not a trailing one
  std::string literal_;
  char quote_ = '\0';
  bool escaped_ = false;
};

// Valid JSON for a whole text that is an object or array as LenientJson reads it.
std::optional<std::string> mend_json(std::string_view text);

// As inside a JSON string. It goes byte by byte, so the text may be cut anywhere.
std::string escape_json(std::string_view text);
// And nested no deeper than kMaxArgumentNesting.
bool is_valid_json(std::string_view text);

}  // namespace tandem
