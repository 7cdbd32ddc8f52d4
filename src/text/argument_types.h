#pragma once

// Most markup writes a string argument bare, so only the tool's schema tells 7 from "7".

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tandem {

inline constexpr int kMaxArgumentNesting = 32;

class ArgumentType {
 public:
  enum Kind : uint8_t { kString = 1, kNumber = 2, kBoolean = 4, kNull = 8, kArray = 16, kObject = 32, kAny = 63 };

  explicit ArgumentType(unsigned kinds = kAny, bool enumerated = false) : kinds_(kinds), enumerated_(enumerated) {}

  // Where markup says whether a value is a string. The schema has the last word.
  [[nodiscard]] ArgumentType declared_as(bool string) const;
  // Whether every value that starts so is that very string.
  [[nodiscard]] bool is_surely_text(std::string_view start) const;
  // A value that fits no type of the schema becomes a string.
  [[nodiscard]] std::string to_json(std::string_view value) const;

 private:
  unsigned kinds_;
  bool enumerated_;
  bool quoted_ = false;  // a string comes as JSON
};

class ToolTypes {
 public:
  // From OpenAI's list of tools.
  explicit ToolTypes(const nlohmann::ordered_json& tools);

  [[nodiscard]] ArgumentType of(const std::string& tool, const std::string& argument) const;

 private:
  std::map<std::string, std::map<std::string, ArgumentType>> types_;
};

// As inside a JSON string. It goes byte by byte, so the text may be cut anywhere.
std::string escape_json(std::string_view text);
// And nested no deeper than kMaxArgumentNesting.
bool is_valid_json(std::string_view text);

}  // namespace tandem
