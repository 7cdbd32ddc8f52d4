#pragma once

#include <optional>
#include <span>
#include <string_view>

namespace tandem {

// The known word that was most likely meant, if any is near.
std::optional<std::string_view> nearest_word(std::string_view typed, std::span<const std::string_view> known);

}  // namespace tandem
