#pragma once

// What an answer may look like, as one of xgrammar's structural tags.

#include <nlohmann/json.hpp>

#include "text/answer_parser.h"

namespace tandem::answer_grammar {

using Json = nlohmann::ordered_json;

Json schema(Json json_schema);
Json any_object();
Json regex(std::string_view pattern);
Json ebnf(std::string_view rules);

struct Tool {
  std::string name;
  Json parameters;  // a schema; null for any arguments
};

// One call or, if `parallel`, any number.
Json calls(const CallMarkup& markup, const std::vector<Tool>& tools, bool parallel);
// Free text, which those calls may follow.
Json text_then_maybe(const CallMarkup& markup, Json calls);
Json either(Json first, Json second);

// The whole tag. Reasoning, which comes first, is free.
std::string after_reasoning(const std::optional<ReasoningMarkup>& markup, ReasoningStart start, Json format);

}  // namespace tandem::answer_grammar
