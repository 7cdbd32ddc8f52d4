#include "server/form.h"

#include "base/error.h"
#include "text/answer_grammar.h"

namespace tandem::server {
namespace {

// SGLang's clients send it as a string.
Json read_schema(const Field& field) {
  Json schema = field.is_text() ? parse_json(field.text()) : field.json();
  if (!schema.is_object() && !schema.is_boolean()) field.refuse("must be a JSON schema");
  return answer_grammar::schema(std::move(schema));
}

}  // namespace

std::optional<Form> read_form(const Field& options) {
  std::vector<Form> forms;
  const Field format = options["response_format"];
  if (const std::string_view type = format.is_unset() ? "text" : format["type"].text(); type == "json_schema") {
    forms.push_back({read_schema(format["json_schema"]["schema"]), format["json_schema"]["strict"].flag(true)});
  } else if (type == "json_object") {
    forms.push_back({answer_grammar::any_object()});
  } else if (type != "text") {
    format["type"].refuse("must be text, json_object or json_schema");
  }
  if (const Field schema = options["json_schema"]; !schema.is_unset()) forms.push_back({read_schema(schema)});
  if (const Field pattern = options["regex"]; !pattern.is_unset())
    forms.push_back({answer_grammar::regex(pattern.text())});
  if (const Field rules = options["ebnf"]; !rules.is_unset()) forms.push_back({answer_grammar::ebnf(rules.text())});
  if (forms.size() > 1) fail<BadRequest>("Give only one of response_format, json_schema, regex and ebnf");
  return forms.empty() ? std::nullopt : std::optional(std::move(forms[0]));
}

}  // namespace tandem::server
