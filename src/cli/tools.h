#pragma once

#include "cli/settings.h"

// The commands that study a model or the machine, and then end. Each returns whether all was well, or throws Error.
namespace tandem {

bool bench(const Settings& settings);
bool plan(const Settings& settings);
bool verify(const Settings& settings);
bool doctor(std::span<const std::string> arguments);

}  // namespace tandem
