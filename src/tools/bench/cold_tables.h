#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"

namespace tandem {

// Makes each read of an n-gram table wait for a read from `file` that bypasses the page cache. The values stay those of
// `weights`, so any large file can stand in for the table of dummy weights.
std::unique_ptr<Checkpoint> with_cold_tables(std::unique_ptr<Checkpoint> weights, const std::filesystem::path& file);

}  // namespace tandem
