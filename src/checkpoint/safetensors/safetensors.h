#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"

namespace tandem {

// Opens model.safetensors, or the shards that model.safetensors.index.json lists. Checks every header against its
// file and the index, and reads no weights.
std::unique_ptr<Checkpoint> open_safetensors(const std::filesystem::path& folder);

}  // namespace tandem
