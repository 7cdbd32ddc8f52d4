#include "text/argument_types.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "text/conversation.h"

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
    for (const char* key : {"anyOf", "oneOf", "allOf"}) {
      for (const Json& option : member(schema, key)) kinds |= kinds_of(option);
    }
    if (const Json& reference = member(schema, "$ref"); reference.is_string()) {
      kinds |= kinds_of(resolve(reference.get_ref<const std::string&>()));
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

}  // namespace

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
  }
  return fmt::format("\"{}\"", escape_json(enumerated_ ? bare : value));
}

ToolTypes::ToolTypes(const Json& tools) {
  for (const Json& tool : tools) {
    const Json& parameters = member(member(tool, "function"), "parameters");
    const Json& properties = member(parameters, "properties");
    if (!properties.is_object()) continue;
    auto& types = types_[text_member(member(tool, "function"), "name")];
    for (const auto& [name, schema] : properties.items()) {
      SchemaWalk walk{parameters};
      const unsigned kinds = walk.kinds_of(schema);
      types.emplace(name, ArgumentType(kinds, walk.enumerated));
    }
  }
}

ArgumentType ToolTypes::of(const std::string& tool, const std::string& argument) const {
  const auto types = types_.find(tool);
  if (types == types_.end() || !types->second.contains(argument)) return ArgumentType();
  return types->second.at(argument);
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
  return depth == 0 && !text.starts_with("\xef") && Json::accept(text);  // it would skip a byte order mark
}

}  // namespace tandem
