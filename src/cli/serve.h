#pragma once

#include "cli/settings.h"

namespace tandem {

// Serves until SIGINT or SIGTERM. Throws Error if it cannot start, and ends the process if the engine breaks down.
void serve(const Settings& settings);

}  // namespace tandem
