#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tandem {

// Parses a JSON object nested at most 64 deep, or throws an Error that names `file`. A byte order mark is skipped.
// Python's NaN and Infinity become strings, so they trouble only a reader who wants a number from them.
nlohmann::json parse_json_object(std::string_view text, std::string_view file);

// The start of a value, for messages.
std::string json_excerpt(const nlohmann::json& value, size_t max_length = 60);

}  // namespace tandem
