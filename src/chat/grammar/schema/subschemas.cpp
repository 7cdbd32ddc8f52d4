#include "chat/grammar/schema/subschemas.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string>

#include "chat/templates/conversation.h"

namespace tandem::schema {
namespace {

// The standard's, and then those of OpenAPI, Gemini, editors and form builders.
constexpr auto kAnnotations = std::to_array<std::string_view>({"$schema",
                                                               "$id",
                                                               "id",
                                                               "$anchor",
                                                               "$comment",
                                                               "$defs",
                                                               "definitions",
                                                               "title",
                                                               "description",
                                                               "default",
                                                               "examples",
                                                               "deprecated",
                                                               "readOnly",
                                                               "writeOnly",
                                                               "contentEncoding",
                                                               "contentMediaType",
                                                               "contentSchema",
                                                               "discriminator",
                                                               "example",
                                                               "externalDocs",
                                                               "nullable",
                                                               "xml",
                                                               "propertyOrdering",
                                                               "markdownDescription",
                                                               "enumDescriptions",
                                                               "enumNames",
                                                               "errorMessage",
                                                               "name",
                                                               "optional",
                                                               "strict"});

// References below such an identifier would be relative to it.
bool has_inner_id(const Json& json) {
  return json.is_structured() && std::ranges::any_of(json, [](const Json& child) {
           return member(child, "$id").is_string() || has_inner_id(child);
         });
}

std::string without_percent_escapes(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = text[i];
    if (byte == '%' && i + 2 < text.size() &&
        std::from_chars(&text[i + 1], &text[i + 2] + 1, byte, 16).ec == std::errc())
      i += 2;
    plain += static_cast<char>(byte);
  }
  return plain;
}

}  // namespace

bool is_annotation(std::string_view keyword) {
  return keyword.starts_with("x-") || std::ranges::find(kAnnotations, keyword) != kAnnotations.end();
}

Subschemas::Subschemas(const Json& root) : root_(root), has_inner_ids_(has_inner_id(root)), sets_(2) {
  static const Json never = false;
  sets_[kNoValue].push_back({&never});
  const std::string dialect = member(root, "$schema").dump(-1, ' ', false, Json::error_handler_t::replace);
  for (const int draft : {4, 6, 7}) {
    if (dialect.find("draft-0" + std::to_string(draft)) != std::string::npos) draft_ = draft;
  }
  if (dialect.find("2019-09") != std::string::npos) draft_ = 2019;
}

const Json& Subschemas::follow(const Json& reference) {
  const Json*& target = targets_[&reference];
  if (target != nullptr) return *target;
  const auto& text = reference.get_ref<const std::string&>();
  if (has_inner_ids_) throw Unenforceable("cannot be enforced where a part of the schema has its own $id");
  if (text != "#" && !text.starts_with("#/")) throw Unenforceable("must be a JSON pointer, such as #/$defs/name");
  const Json::json_pointer pointer(without_percent_escapes(std::string_view(text).substr(1)));
  if (!root_.contains(pointer)) throw Unenforceable("points to nothing");
  target = &root_.at(pointer);
  return *target;
}

bool Subschemas::ignores(const Json& schema, std::string_view keyword) const {
  if (draft_ <= 7 && keyword != "$ref" && schema.contains("$ref")) return true;
  if (keyword == "prefixItems") return draft_ < 2020;
  if (keyword == "additionalItems") return draft_ == 2020;
  if (keyword == "dependencies") return draft_ > 7;
  if (keyword.starts_with("dependent") || keyword.starts_with("unevaluated")) return draft_ <= 7;
  if (keyword == "if") return draft_ < 7;
  return draft_ == 4 && (keyword == "const" || keyword == "propertyNames");
}

SetId Subschemas::with(SetId set, Condition condition) {
  const Json& schema = *condition.schema;
  if (schema.is_boolean()) return schema.get<bool>() == condition.holds ? set : kNoValue;
  if (schema.is_object() && schema.empty()) return condition.holds ? set : kNoValue;
  std::vector<Condition> conditions = sets_[set];
  if (set == kNoValue || std::ranges::count(conditions, condition) > 0) return set;
  conditions.push_back(condition);
  std::vector<Condition> sorted = conditions;
  std::ranges::sort(sorted);
  const auto [entry, is_new] = ids_.try_emplace(std::move(sorted), static_cast<SetId>(sets_.size()));
  if (is_new) sets_.push_back(std::move(conditions));
  return entry->second;
}

const Json& Subschemas::spell_out(const Json& value) {
  Json& schema = constants_[&value];
  if (!schema.is_null()) return schema;
  Json members = value;
  for (Json& each : members) each = Json{{"enum", Json::array({std::move(each)})}};
  if (value.is_array()) {
    return schema = {{"type", "array"},
                     {draft_ < 2020 ? "items" : "prefixItems", std::move(members)},
                     {"minItems", value.size()},
                     {"maxItems", value.size()}};
  }
  Json names = Json::array();
  for (const auto& item : value.items()) names.push_back(item.key());
  return schema = {{"type", "object"},
                   {"properties", std::move(members)},
                   {"required", std::move(names)},
                   {"maxProperties", value.size()}};
}

}  // namespace tandem::schema
