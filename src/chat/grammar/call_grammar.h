#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "chat/grammar/schema/program.h"
#include "chat/grammar/schema/reader.h"
#include "chat/templates/markup.h"

namespace tandem {

// Adds a subroutine that writes one call or, if `parallel`, any number. `tools` is a list as OpenAI has it, in which a
// tool with no parameters takes any arguments. Throws BadRequest for a strict schema that cannot be enforced.
schema::OpId add_calls(schema::Program& program, const CallMarkup& markup, const nlohmann::ordered_json& tools,
                       bool parallel, schema::Budget& budget);

// What the text before the calls must not contain, as it would start one.
std::vector<std::string_view> call_openers(const CallMarkup& markup);

}  // namespace tandem
