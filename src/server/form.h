#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "server/field.h"

namespace tandem::server {

// What a client says that the output must look like.
struct Form {
  Json format;  // see text/answer_grammar.h
  bool exact = true;
};

// From response_format, json_schema, regex or ebnf. Throws BadRequest.
std::optional<Form> read_form(const Field& options);

}  // namespace tandem::server
