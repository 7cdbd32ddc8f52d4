#pragma once

// Sets of numbers, as the languages of their JSON numerals. A numeral is kept only if it passes both as a decimal and
// as the double that a validator makes of it.

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "chat/grammar/schema/automaton.h"

namespace tandem::schema {

// With this bound, no numeral overflows or underflows a double.
inline constexpr int kLongestNumeral = 100;

const Language& all_numerals();
// With no point and no exponent.
const Language& integer_numerals();
// Short enough not to be rounded to an integer.
const Language& fraction_numerals();

// The one spelling of a constant.
std::string numeral_of(const nlohmann::ordered_json& number);

enum class Side : int8_t { kBelow = -1, kAbove = 1 };

Language numerals_beside(const Language& numerals, const nlohmann::ordered_json& bound, Side side, bool exclusive);

// Both throw Unenforceable for a large step, and for one such as 0.1, whose multiples depend on rounding.
Language multiples(const Language& numerals, double step);
Language non_multiples(const Language& numerals, double step);

}  // namespace tandem::schema
