#include "chat/parsers/argument_types.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <vector>

#include "chat/templates/conversation.h"

namespace tandem {
namespace {

using Json = Conversation::Json;
using Kind = ArgumentType::Kind;

struct Literal {
  std::string_view written;
  std::string_view json;
  Kind kind;
};

// Models sometimes write Python's.
constexpr std::array kLiterals{Literal{"true", "true", Kind::kBoolean},   Literal{"True", "true", Kind::kBoolean},
                               Literal{"false", "false", Kind::kBoolean}, Literal{"False", "false", Kind::kBoolean},
                               Literal{"null", "null", Kind::kNull},      Literal{"None", "null", Kind::kNull}};

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpaces)));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// Of JSON that starts with it, if not a literal.
unsigned kind_by_first(char first) {
  if (first == '{') return Kind::kObject;
  if (first == '[') return Kind::kArray;
  return first == '-' || (first >= '0' && first <= '9') ? unsigned{Kind::kNumber} : 0U;
}

unsigned kind_named(const Json& name) {
  if (name == "string") return Kind::kString;
  if (name == "number" || name == "integer") return Kind::kNumber;
  if (name == "boolean") return Kind::kBoolean;
  if (name == "null") return Kind::kNull;
  if (name == "array") return Kind::kArray;
  return name == "object" ? Kind::kObject : Kind::kAny;
}

// Follows references and alternatives, as far as a budget for the whole argument goes.
struct SchemaWalk {
  const Json& root;
  int budget = 64;
  bool enumerated = false;

  unsigned kinds_of(const Json& schema) {
    if (--budget < 0) return Kind::kAny;
    unsigned kinds = 0;
    for (const Json& value : member(schema, "enum")) kinds |= kind_named(value.type_name());
    if (schema.contains("const")) kinds |= kind_named(schema["const"].type_name());
    if (kinds != 0) {
      enumerated = true;
      return kinds;
    }
    for (const Json& name : member(schema, "type")) kinds |= kind_named(name);
    if (kinds != 0) return kinds | (member(schema, "nullable") == true ? unsigned{Kind::kNull} : 0U);
    for (const char* key : {"anyOf", "oneOf"}) {
      for (const Json& option : member(schema, key)) kinds |= kinds_of(option);
    }
    if (kinds == 0) kinds = Kind::kAny;
    for (const Json& part : member(schema, "allOf")) kinds &= kinds_of(part);
    if (const Json& reference = member(schema, "$ref"); reference.is_string()) {
      kinds &= kinds_of(resolve(reference.get_ref<const std::string&>()));
    }
    return kinds != 0 ? kinds : unsigned{Kind::kAny};
  }

  [[nodiscard]] const Json& resolve(std::string_view reference) const {
    const Json* target = &root;
    for (size_t slash = reference.find('/'); slash != std::string_view::npos;) {
      const size_t start = slash + 1;
      slash = reference.find('/', start);
      target = &member(*target, std::string(reference.substr(start, slash - start)).c_str());
    }
    return *target;
  }
};

ArgumentType type_in(const Json& root, const Json& schema) {
  SchemaWalk walk{root};
  const unsigned kinds = walk.kinds_of(schema);
  return {kinds, walk.enumerated};
}

// Properties count wherever the root's references, alternatives and conditions lead.
ToolTypes::Tool describe_tool(const Json& root) {
  constexpr size_t kMaxSubschemas = 256;
  std::vector<const Json*> schemas{&root};
  const auto visit = [&](const Json& schema) {
    if (schema.is_object() && schemas.size() < kMaxSubschemas && std::ranges::count(schemas, &schema) == 0)
      schemas.push_back(&schema);
  };
  ToolTypes::Tool tool;
  for (size_t next = 0; next < schemas.size();) {
    const Json& schema = *schemas[next++];
    if (const Json& properties = member(schema, "properties"); properties.is_object()) {
      for (const auto& [name, property] : properties.items())
        tool.arguments[name] = tool.arguments[name].joined_with(type_in(root, property));
    }
    tool.others = tool.others.joined_with(type_in(root, member(schema, "additionalProperties")));
    for (const char* key : {"anyOf", "oneOf", "allOf", "dependentSchemas"})
      std::ranges::for_each(member(schema, key), visit);
    for (const char* key : {"then", "else"}) visit(member(schema, key));
    if (const Json& reference = member(schema, "$ref"); reference.is_string())
      visit(SchemaWalk{root}.resolve(reference.get_ref<const std::string&>()));
  }
  return tool;
}

}  // namespace

ArgumentType ArgumentType::joined_with(const ArgumentType& other) const {
  if (kinds_ == kAny || other.kinds_ == kAny) return kinds_ == kAny ? other : *this;
  return {kinds_ | other.kinds_, enumerated_ && other.enumerated_};
}

ArgumentType ArgumentType::declared_as(bool string) const {
  ArgumentType narrowed = *this;
  const unsigned both = kinds_ & (string ? unsigned{kString} : ~unsigned{kString});
  if (both != 0) narrowed.kinds_ = both;
  narrowed.quoted_ = !string;
  return narrowed;
}

bool ArgumentType::is_surely_text(std::string_view start) const {
  if ((kinds_ & kString) == 0 || enumerated_ || quoted_) return false;
  if (kinds_ == kString) return true;
  start = trimmed(start);
  const auto may_be = [&](const Literal& literal) {
    return (kinds_ & literal.kind) != 0 && literal.written.starts_with(start);
  };
  return !start.empty() && (kinds_ & kind_by_first(start.front())) == 0 && std::ranges::none_of(kLiterals, may_be);
}

std::string ArgumentType::to_json(std::string_view value) const {
  const std::string_view bare = trimmed(value);
  if (!is_surely_text(value) && !bare.empty()) {
    const bool may_be_text = (kinds_ & kString) != 0;
    for (const Literal& literal : kLiterals) {
      // Where text would do, "None" is a word.
      const bool fits = !may_be_text || ((kinds_ & literal.kind) != 0 && literal.written == literal.json);
      if (bare == literal.written && fits) return std::string(literal.json);
    }
    const bool fits = !may_be_text || (kinds_ & kind_by_first(bare.front())) != 0 || (quoted_ && bare.front() == '"');
    if (fits && is_valid_json(bare)) return std::string(bare);
    if (const auto mended = may_be_text ? std::nullopt : mend_json(bare)) return *mended;
  }
  return fmt::format("\"{}\"", escape_json(enumerated_ ? bare : value));
}

ToolTypes::ToolTypes(const Json& tools) {
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    tools_.emplace(text_member(function, "name"), describe_tool(member(function, "parameters")));
  }
}

const ToolTypes::Tool* ToolTypes::find(std::string_view name) const {
  const auto tool = tools_.find(name);
  return tool == tools_.end() ? nullptr : &tool->second;
}

bool ToolTypes::has_name_starting(std::string_view start) const {
  const auto tool = tools_.lower_bound(start);
  return tool != tools_.end() && tool->first.starts_with(start);
}

ArgumentType ToolTypes::of(const std::string& tool, const std::string& argument) const {
  const Tool* found = find(tool);
  if (found == nullptr) return {};
  return found->declares(argument) ? found->arguments.at(argument) : found->others;
}

}  // namespace tandem
