#pragma once

#include <filesystem>

#include "cli/flag_parser.h"

namespace tandem {

// Applies a YAML file whose keys are flags without their dashes. Returns the main name of each flag that it gives.
// Throws UsageError, with the file and the line, or Error if it cannot be read.
std::vector<std::string> apply_config_file(std::span<const FlagGroup> groups, const std::filesystem::path& file);

}  // namespace tandem
