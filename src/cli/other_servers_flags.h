#pragma once

#include <optional>
#include <span>
#include <string>

#include "cli/flag_parser.h"

namespace tandem {

// One line that gives Tandem's equivalent for each of llama.cpp's and vLLM's flags among the arguments, if there are
// any. A flag that `groups` know is not one. It repeats no values, which may be secrets.
std::optional<std::string> explain_other_servers_flags(std::span<const FlagGroup> groups,
                                                       std::span<const std::string> arguments);

}  // namespace tandem
