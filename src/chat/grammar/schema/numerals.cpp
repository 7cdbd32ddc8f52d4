#include "chat/grammar/schema/numerals.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "chat/grammar/schema/pattern.h"

namespace tandem::schema {
namespace {

constexpr double kLastExactInteger = 9007199254740991.0;

int sign_of(int difference) { return (difference > 0) - (difference < 0); }

// 0.digits times ten to the scale. Zero has no digits.
struct Decimal {
  bool negative = false;
  std::string digits;
  int scale = 0;

  explicit Decimal(const std::string& numeral) : negative(numeral[0] == '-') {
    const size_t exponent = numeral.find('e');
    digits = numeral.substr(0, exponent).substr(negative ? 1 : 0);
    scale = static_cast<int>(std::min(digits.find('.'), digits.size()));
    if (exponent != std::string::npos) scale += std::stoi(numeral.substr(exponent + 1));
    std::erase(digits, '.');
    digits.erase(digits.find_last_not_of('0') + 1);
  }
};

// Validators compare integers with a large double's exact value, not with its shortest spelling.
Decimal decimal_of(double number) {
  if (std::abs(number) > kLastExactInteger) return Decimal(fmt::format("{:.0f}", number));
  std::array<char, 32> text{};
  return Decimal({text.data(), std::to_chars(text.begin(), text.end(), number, std::chars_format::scientific).ptr});
}

// Keeps the numerals that `accepts(scan)` holds for, where `read(scan, code)` has said yes to each code.
template <class Scan, class Read, class Accepts>
Language filter_numerals(const Language& numerals, Read read, Accepts accepts) {
  if (numerals == no_strings()) return numerals;
  return explore(std::pair(0, Scan{}), [&](const std::pair<int, Scan>& key, const auto& add) {
    const Automaton::State& state = numerals->states[key.first];
    for (const auto& [first, last, next] : state.edges) {
      for (char32_t code = first; code <= last; ++code) {
        if (Scan scan = key.second; read(scan, static_cast<char>(code))) add(code, code, {next, scan});
      }
    }
    return state.accepts && accepts(key.second);
  });
}

// What the start of a numeral says about how it compares with a bound.
struct Comparison {
  enum Part : uint8_t { kWhole, kFraction, kExponent, kNegativeExponent };

  Part part = kWhole;
  bool negative = false;
  bool nonzero = false;
  int order = 0;       // of the first digit that differs from the bound's
  size_t matched = 0;  // digits, until then
  int scale = 0;
  int exponent = 0;

  auto operator<=>(const Comparison&) const = default;

  bool read(char code, const Decimal& bound) {
    // Past this, a larger scale or exponent changes nothing, and would only add states.
    const int far = std::abs(bound.scale) + 2;
    if (code == '.') {
      part = kFraction;
    } else if (code == 'e' || code == 'E') {
      part = kExponent;
      order = order_of_digits(bound);
      matched = bound.digits.size();
      return scale == 1;  // as in 2.5e-3
    } else if (code == '-') {
      negative = negative || part == kWhole;
      if (part == kExponent) part = kNegativeExponent;
    } else if (part >= kExponent) {
      if (code != '+') exponent = std::min(exponent * 10 + (code - '0'), far);
    } else if (!nonzero && code == '0') {
      if (part == kFraction) scale = std::max(scale - 1, -std::min(far, kLongestNumeral));
    } else {
      nonzero = true;
      if (part == kWhole) scale = std::min({scale + 1, far, kLongestNumeral});
      if (order == 0) order = sign_of(code - (matched < bound.digits.size() ? bound.digits[matched] : '0'));
      matched = order == 0 ? std::min(matched + 1, bound.digits.size()) : 0;
    }
    if (part == kFraction && nonzero && scale != 1 && scale != bound.scale) {
      // The scale has decided, and no exponent can follow.
      order = 1;
      matched = 0;
    }
    return true;
  }

  [[nodiscard]] int order_of_digits(const Decimal& bound) const {
    return order == 0 && matched < bound.digits.size() ? -1 : order;
  }

  // The sign of the numeral minus the bound.
  [[nodiscard]] int result(const Decimal& bound) const {
    const int own_sign = !nonzero ? 0 : negative ? -1 : 1;
    const int bound_sign = bound.digits.empty() ? 0 : bound.negative ? -1 : 1;
    if (own_sign != bound_sign) return sign_of(own_sign - bound_sign);
    const int by_scale = sign_of(scale + (part == kNegativeExponent ? -exponent : exponent) - bound.scale);
    return own_sign * (by_scale != 0 ? by_scale : order_of_digits(bound));
  }
};

Language compare_numerals(const Language& numerals, const Decimal& bound, Side side, bool exclusive) {
  return filter_numerals<Comparison>(
      numerals, [&](Comparison& scan, char code) { return scan.read(code, bound); },
      [&](const Comparison& scan) {
        // Where negative numbers are ruled out, so is the minus of -0.
        if (scan.negative && !scan.nonzero) return false;
        const int result = scan.result(bound);
        return result == static_cast<int>(side) || (result == 0 && !exclusive);
      });
}

Language numerals_like(const std::string& pattern) {
  return pattern_language("^(" + pattern + ")$", Reading::kStandard);
}

// Validators divide in floating point, which is exact for short numerals and steps with few binary places.
Language by_remainder(const Language& numerals, double step, bool divides) {
  constexpr int kMaxPlaces = 4;
  constexpr double kMaxModulus = 10'000;
  int places = 0;
  while (places <= kMaxPlaces && std::fmod(std::ldexp(step, places), 1) != 0) ++places;
  if (places > kMaxPlaces) throw Unenforceable("can be enforced only for integers and for multiples of 0.0625");
  if (step * std::pow(10, places) > kMaxModulus) throw Unenforceable("is too large to enforce");
  const auto modulus = static_cast<int>(std::lround(step * std::pow(10, places)));

  using Scan = std::pair<int, int>;  // the remainder, and the codes read from the point on
  const auto read = [&](Scan& scan, char code) {
    if (code == '.' || scan.second > 0) ++scan.second;
    if (code != '.' && code != '-') scan.first = (scan.first * 10 + (code - '0')) % modulus;
    return code != 'e' && code != 'E' && scan.second <= places + 1;
  };
  const auto accepts = [&](Scan scan) {
    for (int place = std::max(scan.second - 1, 0); place < places; ++place) scan.first = scan.first * 10 % modulus;
    return (scan.first == 0) == divides;
  };
  const bool is_exact = places == 0 && divides;
  const Language candidates = is_exact ? integer_numerals() : numerals_like(R"(-?\d{1,10}(\.\d+)?)");
  return filter_numerals<Scan>(both(numerals, candidates), read, accepts);
}

}  // namespace

const Language& all_numerals() {
  static const Language all =
      numerals_like(R"(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d\d?)?|-?[1-9](\.\d+)?[eE][+-]?[12]\d\d)");
  return all;
}

const Language& integer_numerals() {
  static const Language integers = numerals_like(R"(0|-?[1-9]\d*)");
  return integers;
}

const Language& fraction_numerals() {
  static const Language fractions = numerals_like(R"(-?(0|[1-9]\d{0,8})\.\d{0,5}[1-9])");
  return fractions;
}

std::string numeral_of(const nlohmann::ordered_json& number) {
  const auto value = number.get<double>();
  if (value == 0) return "0";
  return number.is_number_float() && value == std::floor(value) && std::abs(value) < 1e99 ? fmt::format("{:.0f}", value)
                                                                                          : number.dump();
}

Language numerals_beside(const Language& numerals, const nlohmann::ordered_json& bound, Side side, bool exclusive) {
  const auto value = bound.get<double>();
  if (value == 0 || (!exclusive && std::abs(value) <= kLastExactInteger))
    return compare_numerals(numerals, decimal_of(value), side, exclusive);
  // Numerals just inside the bound would be rounded onto it, or past it. So the next double is the bound.
  const double inner = std::nextafter(value, static_cast<int>(side) * HUGE_VAL);
  if (std::isinf(inner)) return no_strings();
  Language kept = compare_numerals(numerals, decimal_of(inner), side, false);
  if (bound.is_number_float() || std::abs(value) <= kLastExactInteger) return kept;
  return either(kept, compare_numerals(both(numerals, integer_numerals()), Decimal(bound.dump()), side, exclusive));
}

Language multiples(const Language& numerals, double step) {
  const Language kept = by_remainder(numerals, step, true);
  return std::fmod(1, step) == 0 ? either(kept, both(numerals, integer_numerals())) : kept;
}

Language non_multiples(const Language& numerals, double step) {
  const Language kept = by_remainder(numerals, step, false);
  return step == std::floor(step) ? either(kept, both(numerals, fraction_numerals())) : kept;
}

}  // namespace tandem::schema
