#pragma once

#include <optional>
#include <string>
#include <string_view>

// Models were trained on prompts that Python wrote, so these do exactly as it does.
namespace tandem {

// repr() of a finite float: "1.0", "0.1", "1e-07".
std::string python_float(double value);

// repr() of a string: quoted, with what does not print escaped.
std::string python_repr(std::string_view text);

// str.lstrip and str.rstrip, which remove white space unless given the characters to remove.
std::string_view python_lstrip(std::string_view text, std::optional<std::string_view> characters = {});
std::string_view python_rstrip(std::string_view text, std::optional<std::string_view> characters = {});

}  // namespace tandem
