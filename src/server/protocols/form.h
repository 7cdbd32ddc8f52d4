#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "chat/templates/markup.h"
#include "server/protocols/field.h"

namespace tandem::server {

// What a client says that the output must look like.
struct Form {
  Json format;        // see chat/grammar/answer_grammar.h
  bool exact = true;  // see GrammarSource
};

// From response_format, json_schema, regex or ebnf. Throws BadRequest.
std::optional<Form> read_form(const Field& options);

// Which calls a chat's answer may or must hold.
struct ToolChoice {
  bool forced = false;                           // at least one call
  bool single = false;                           // at most one
  std::optional<std::set<std::string>> allowed;  // absent means every declared tool
};

// The form of a chat's whole answer after its reasoning, given the form that its text must have, if any. Nothing if
// the answer is free. Throws BadRequest.
std::optional<Form> shape_answer(const Json& chat, const ToolChoice& choice, const CallMarkup* markup,
                                 std::optional<Form> text);

}  // namespace tandem::server
