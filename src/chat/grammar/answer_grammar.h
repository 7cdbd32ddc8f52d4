#pragma once

// What an answer may look like. A format is a JSON description of that, which these functions make and combine.

#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "chat/templates/markup.h"

namespace tandem::schema {
class Program;
}

namespace tandem::answer_grammar {

using Json = nlohmann::ordered_json;

// Unless it is `strict`, what cannot be enforced is left out.
Json schema(Json json_schema, bool strict);
Json any_object();
Json regex(std::string_view pattern);
Json ebnf(std::string_view rules);

// One call or, if `parallel`, any number. `tools` is a list as OpenAI has it, in which a tool with no parameters takes
// any arguments.
Json calls(const CallMarkup& markup, Json tools, bool parallel);
// Free text, which those calls may follow.
Json text_then_maybe(Json calls);
Json either(Json text, Json calls);

// The grammar of a whole output. A regex or EBNF is xgrammar's to follow, and all else is a program.
struct Rules {
  std::string description;                         // equal for equal rules
  std::string markers;                             // a special token can be written only if its text occurs here
  std::shared_ptr<const schema::Program> program;  // optional

  // The output may follow this structural tag instead, as long as it also stays within `fence`.
  std::string xgrammar_tag;
  std::shared_ptr<const schema::Program> fence;  // optional

  [[nodiscard]] size_t size() const { return description.size(); }
  bool operator==(const Rules& other) const { return description == other.description; }
};

// Reasoning, which comes first, is free. Throws BadRequest for a strict schema that cannot be enforced.
Rules after_reasoning(const std::optional<ReasoningMarkup>& markup, ReasoningStart start, Json format);

}  // namespace tandem::answer_grammar
