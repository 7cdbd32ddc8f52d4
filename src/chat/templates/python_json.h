#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace tandem {

// Python's json.dumps(value, ensure_ascii=False). Quote marks pass through.
std::string python_json(const nlohmann::ordered_json& value);

}  // namespace tandem
