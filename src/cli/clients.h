#pragma once

#include <span>
#include <string>

// The commands that talk to a running server, given what follows their names. Each throws UsageError or Error.
namespace tandem {

void chat(std::span<const std::string> arguments);
void eval(std::span<const std::string> arguments);

}  // namespace tandem
