#pragma once

// Most markup writes a string argument bare, so only the tool's schema tells 7 from "7".

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "chat/parsers/lenient_json.h"

namespace tandem {

class ArgumentType {
 public:
  enum Kind : uint8_t { kString = 1, kNumber = 2, kBoolean = 4, kNull = 8, kArray = 16, kObject = 32, kAny = 63 };

  ArgumentType() = default;
  ArgumentType(unsigned kinds, bool enumerated) : kinds_(kinds), enumerated_(enumerated) {}

  // Where markup says whether a value is a string. The schema has the last word.
  [[nodiscard]] ArgumentType declared_as(bool string) const;
  // For an argument that two subschemas describe. One that gives no type yields to the other.
  [[nodiscard]] ArgumentType joined_with(const ArgumentType& other) const;
  // Whether every value that starts so is that very string.
  [[nodiscard]] bool is_surely_text(std::string_view start) const;
  // A value that fits no type of the schema becomes a string.
  [[nodiscard]] std::string to_json(std::string_view value) const;

 private:
  unsigned kinds_ = kAny;
  bool enumerated_ = false;
  bool quoted_ = false;  // a string comes as JSON
};

class ToolTypes {
 public:
  struct Tool {
    std::map<std::string, ArgumentType> arguments;
    ArgumentType others;  // from additionalProperties

    [[nodiscard]] bool declares(const std::string& argument) const { return arguments.contains(argument); }
  };

  // From OpenAI's list of tools.
  explicit ToolTypes(const nlohmann::ordered_json& tools);

  [[nodiscard]] ArgumentType of(const std::string& tool, const std::string& argument) const;
  // Null for an undeclared tool.
  [[nodiscard]] const Tool* find(std::string_view name) const;
  [[nodiscard]] bool has_name_starting(std::string_view start) const;

 private:
  std::map<std::string, Tool, std::less<>> tools_;
};

}  // namespace tandem
