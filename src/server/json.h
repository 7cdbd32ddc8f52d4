#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace tandem::server {

// Ordered, because chat templates print tool schemas with their keys as the client gave them.
using Json = nlohmann::ordered_json;

inline constexpr size_t kMaxJsonNesting = 64;

// Takes time linear in the text. Throws BadRequest.
Json parse_json(std::string_view text);

// The same, and it must be an object.
Json parse_object(std::string_view body);

// One line. Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);

}  // namespace tandem::server
