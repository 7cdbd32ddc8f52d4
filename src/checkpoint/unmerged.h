#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"

namespace tandem {

// The experts that kt-kernel's converter leaves as a file each, in _layer_L/_numa_P/, when told not to merge them.
// They answer to the names that merging would give them. Null if the folder has none.
std::unique_ptr<Checkpoint> open_unmerged_experts(const std::filesystem::path& folder);

}  // namespace tandem
