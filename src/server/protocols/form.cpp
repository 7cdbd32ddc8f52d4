#include "server/protocols/form.h"

#include "base/error.h"
#include "chat/grammar/answer_grammar.h"
#include "chat/templates/conversation.h"

namespace tandem::server {
namespace {

// SGLang's clients send it as a string.
Json read_schema(const Field& field, bool strict) {
  Json schema = field.is_text() ? parse_json(field.text()) : field.json();
  if (!schema.is_object() && !schema.is_boolean()) field.refuse("must be a JSON schema");
  return answer_grammar::schema(std::move(schema), strict);
}

}  // namespace

std::optional<Form> read_form(const Field& options) {
  std::vector<Form> forms;
  const Field format = options["response_format"];
  if (const std::string_view type = format.is_unset() ? "text" : format["type"].text(); type == "json_schema") {
    forms.push_back({read_schema(format["json_schema"]["schema"], format["json_schema"]["strict"].flag(true))});
  } else if (type == "json_object") {
    forms.push_back({answer_grammar::any_object()});
  } else if (type != "text") {
    format["type"].refuse("must be text, json_object or json_schema");
  }
  if (const Field schema = options["json_schema"]; !schema.is_unset()) forms.push_back({read_schema(schema, true)});
  if (const Field pattern = options["regex"]; !pattern.is_unset())
    forms.push_back({answer_grammar::regex(pattern.text())});
  if (const Field rules = options["ebnf"]; !rules.is_unset()) forms.push_back({answer_grammar::ebnf(rules.text())});
  if (forms.size() > 1) fail<BadRequest>("Give only one of response_format, json_schema, regex and ebnf");
  return forms.empty() ? std::nullopt : std::optional(std::move(forms[0]));
}

std::optional<Form> shape_answer(const Json& chat, const ToolChoice& choice, const CallMarkup* markup,
                                 std::optional<Form> text) {
  const Field body(chat);
  const bool parallel = body["parallel_tool_calls"].flag(true) && !choice.single;
  Json tools = Json::array();
  bool strict = false;
  for (const Json& tool : member(chat, "tools")) {
    const Json& function = member(tool, "function");
    const std::string name = text_member(function, "name");
    if (choice.allowed && !choice.allowed->contains(name)) continue;
    const bool is_strict = flag_member(function, "strict", false);
    strict = strict || is_strict;
    const Json parameters = is_strict || choice.forced ? member(function, "parameters") : Json();
    tools.push_back({{"function", {{"name", name}, {"parameters", parameters}, {"strict", is_strict}}}});
  }
  if (choice.forced && tools.empty()) body["tool_choice"].refuse("asks for a tool that is not among the tools");
  if (markup == nullptr && (choice.forced || strict || (choice.allowed && !member(chat, "tools").empty()))) {
    fail<BadRequest>(
        "Tandem does not know how this model writes tool calls, so it cannot force or constrain them. Start with "
        "--tool-call-parser");
  }
  const bool limits_calls = choice.forced || strict || !parallel || text;
  if (markup == nullptr || !(choice.allowed || (limits_calls && !tools.empty()))) return text;

  Json calls = answer_grammar::calls(*markup, std::move(tools), parallel);
  if (choice.forced) return Form{std::move(calls)};
  if (!text) return Form{answer_grammar::text_then_maybe(std::move(calls))};
  return Form{answer_grammar::either(std::move(text->format), std::move(calls))};
}

}  // namespace tandem::server
