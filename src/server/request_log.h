#pragma once

#include <string_view>

#include "server/generation.h"

namespace tandem::server {

// Logs a request's token counts and rates, and no text. `outcome` is empty if it ended normally.
void log_request(std::string_view path, const Generation& generation, double seconds, std::string_view outcome);

}  // namespace tandem::server
