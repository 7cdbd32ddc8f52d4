#pragma once

// The limits that a container sets, under either version of control groups.

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>

namespace tandem {

// The number after `key` on the first line that starts with it. An empty key reads a file's first number.
std::optional<size_t> read_number(const std::filesystem::path& file, const std::string& key = "");

// `root` holds proc/ and sys/.
size_t container_ram_left(const std::filesystem::path& root = "/");
// Whole processors, and at least one. Nothing without a quota.
std::optional<int> container_processors(const std::filesystem::path& root = "/");

}  // namespace tandem
