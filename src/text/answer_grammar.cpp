#include "text/answer_grammar.h"

#include <fmt/core.h>

namespace tandem::answer_grammar {
namespace {

// Enough for indentation. Without a limit, a model that would rather say something else says spaces for ever.
constexpr int kMostWhiteSpace = 32;

Json fixed(std::string_view text) { return {{"type", "const_string"}, {"value", text}}; }
Json sequence(const std::vector<Json>& elements) { return {{"type", "sequence"}, {"elements", elements}}; }
Json one_of(const std::vector<Json>& elements) { return {{"type", "or"}, {"elements", elements}}; }
Json maybe(Json content) { return {{"type", "optional"}, {"content", std::move(content)}}; }
Json text_without(std::string_view marker) { return {{"type", "any_text"}, {"excludes", Json::array({marker})}}; }
Json newlines() { return regex("\\n{0,3}"); }

Json call(const CallMarkup& markup, const Tool& tool) {
  Json arguments = tool.parameters.is_null() ? any_object() : schema(tool.parameters);
  arguments["style"] = markup.grammar_style;
  std::vector elements{
      fixed(fmt::format("{}{}{}", markup.call_open, markup.numbers_calls ? "functions." : "", tool.name))};
  if (markup.numbers_calls) elements.push_back(regex(":[0-9]{1,4}"));
  elements.insert(elements.end(), {fixed(markup.name_close), std::move(arguments), fixed(markup.call_close)});
  return sequence(elements);
}

}  // namespace

Json schema(Json json_schema) {
  return {{"type", "json_schema"}, {"json_schema", std::move(json_schema)}, {"max_whitespace_cnt", kMostWhiteSpace}};
}

Json any_object() { return schema({{"type", "object"}, {"additionalProperties", true}}); }
Json regex(std::string_view pattern) { return {{"type", "regex"}, {"pattern", pattern}}; }
Json ebnf(std::string_view rules) { return {{"type", "grammar"}, {"grammar", rules}}; }

Json calls(const CallMarkup& markup, const std::vector<Tool>& tools, bool parallel) {
  std::vector<Json> options;
  options.reserve(tools.size());
  for (const Tool& tool : tools) options.push_back(call(markup, tool));
  const Json any_call = one_of(options);
  std::vector elements{fixed(markup.block_open), any_call};
  if (parallel) elements.push_back({{"type", "star"}, {"content", sequence({fixed(markup.between_calls), any_call})}});
  elements.push_back(fixed(markup.block_close));
  return sequence({markup.lead.empty() ? fixed("") : newlines(), sequence(elements)});
}

Json text_then_maybe(const CallMarkup& markup, Json calls) {
  return sequence({text_without(markup.trigger()), maybe(std::move(calls["elements"][1]))});
}

Json either(Json first, Json second) { return one_of({std::move(first), std::move(second)}); }

std::string after_reasoning(const std::optional<ReasoningMarkup>& markup, ReasoningStart start, Json format) {
  // The parser drops these again.
  const Json margin = markup && markup->trims_newlines ? newlines() : fixed("");
  const Json rest_of_reasoning = sequence({text_without(kReasoningClose), fixed(kReasoningClose)});
  Json reasoning = fixed("");
  if (start == ReasoningStart::kInside) reasoning = rest_of_reasoning;
  if (start == ReasoningStart::kMayOpen)
    reasoning = maybe(sequence({margin, fixed(kReasoningOpen), rest_of_reasoning}));
  const Json tag{{"type", "structural_tag"}, {"format", sequence({reasoning, margin, std::move(format)})}};
  return tag.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace tandem::answer_grammar
