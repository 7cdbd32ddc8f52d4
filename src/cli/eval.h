#pragma once

#include <span>
#include <string>

namespace tandem {

// `tandem eval`, given what follows it. Throws UsageError or Error.
void eval(std::span<const std::string> arguments);

}  // namespace tandem
