#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tandem {

// Renders with an object of variables. Safe from any thread. Throws BadRequest if the template fails or raises.
using JinjaTemplate = std::function<std::string(nlohmann::ordered_json variables)>;

// Jinja as transformers sets it up: trim_blocks, lstrip_blocks, loop controls, tojson, raise_exception and
// strftime_now. Throws Error for a syntax error.
JinjaTemplate compile_jinja(const std::string& source);

}  // namespace tandem
