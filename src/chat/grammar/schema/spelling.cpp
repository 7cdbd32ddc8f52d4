#include "chat/grammar/schema/spelling.h"

#include <map>
#include <mutex>
#include <string>

#include "base/error.h"

namespace tandem::schema {
namespace {

constexpr char32_t kHighSurrogates = 0xD800;
constexpr char32_t kLowSurrogates = 0xDC00;
constexpr char32_t kLastSurrogate = 0xDFFF;

char32_t paired(char32_t high, char32_t low) {
  return 0x10000 + ((high - kHighSurrogates) << 10) + (low - kLowSurrogates);
}

bool begin_character(Place& place, uint8_t byte) {
  if (byte == '\\') {
    place.mode = Place::kBackslash;
    place.code = 0;
    return true;
  }
  if (byte < 0xC2 || byte > 0xF4) return false;
  place.left = byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
  place.mode = static_cast<Place::Mode>(place.left);
  place.code = byte & (0x3FU >> place.left);
  return true;
}

bool read_escape_letter(Place& place, uint8_t byte) {
  if (byte == 'u') {
    place.mode = Place::kHex;
    place.left = 4;
    return true;
  }
  const size_t letter = std::string_view("\"\\/bfnrt").find(static_cast<char>(byte));
  if (letter == std::string_view::npos) return false;
  place.mode = Place::kBetween;
  place.code = static_cast<uint8_t>("\"\\/\b\f\n\r\t"[letter]);
  return true;
}

bool read_hex_digit(Place& place, uint8_t byte) {
  const size_t digit = std::string_view("0123456789abcdef0123456789ABCDEF").find(static_cast<char>(byte));
  if (digit == std::string_view::npos) return false;
  place.code = place.code << 4 | digit % 16;
  if (--place.left > 0) return true;
  if (place.mode == Place::kPairHex) {
    place.code = paired(place.code >> 16, place.code & 0xFFFF);
    place.mode = Place::kBetween;
  } else {
    place.mode = place.code >= kHighSurrogates && place.code < kLowSurrogates ? Place::kPairBackslash : Place::kBetween;
  }
  return true;
}

}  // namespace

const Guard* Guard::of(const std::vector<std::string_view>& markers) {
  static std::mutex mutex;
  static auto& guards = *new std::map<std::vector<std::string>, Guard>;  // detached threads may outlive main()
  if (markers.empty()) return nullptr;
  const std::vector<std::string> key(markers.begin(), markers.end());
  const std::scoped_lock lock(mutex);
  const auto known = guards.find(key);
  return known != guards.end() ? &known->second : &guards.emplace(key, Guard(markers)).first->second;
}

// A state is the longest end of the stream that starts a marker.
Guard::Guard(const std::vector<std::string_view>& markers) {
  std::map<std::string, uint8_t> states{{"", 0}};
  for (const std::string_view marker : markers) {
    for (size_t size = 1; size < marker.size(); ++size) states.emplace(marker.substr(0, size), states.size());
  }
  ensure(states.size() < kFound, "markers are short");
  table_.resize(states.size());
  for (const std::string_view marker : markers) states[std::string(marker)] = kFound;
  for (const auto& [start, state] : states) {
    for (int byte = 0; byte < 256 && state != kFound; ++byte) {
      std::string end = start + static_cast<char>(byte);
      while (!states.contains(end)) end.erase(0, 1);
      table_[state][byte] = states.at(end);
    }
  }
}

bool Guard::finds(std::string_view text) const {
  uint8_t state = 0;
  return std::ranges::any_of(text, [&](uint8_t byte) { return (state = next(state, byte)) == kFound; });
}

bool Spelling::decode(Place& place, uint8_t byte) const {
  switch (place.mode) {
    case Place::kBetween:
      return begin_character(place, byte);
    case Place::kBackslash:
      return read_escape_letter(place, byte);
    case Place::kPairBackslash:
      place.mode = Place::kPairU;
      return byte == '\\';
    case Place::kPairU:
      place.mode = Place::kPairHex;
      place.left = 4;
      return byte == 'u';
    case Place::kHex:
    case Place::kPairHex:
      return read_hex_digit(place, byte) && (place.mode != Place::kBetween || place.code < ' ' || place.code > '~' ||
                                             (place.code >= '<' && place.code <= '>') || escapes_ascii());
    default:
      place.code = place.code << 6 | (byte & 0x3FU);
      if (--place.left == 0) place.mode = Place::kBetween;
      return (byte & 0xC0) == 0x80;
  }
}

std::array<Spelling::Range, 6> Spelling::candidates(const Place& place) const {
  const auto completions = [&](int bits) { return Range{place.code << bits, ((place.code + 1) << bits) - 1}; };
  const auto clip = [](Range range, char32_t first, char32_t last) {
    return Range{std::max(range.first, first), std::min(range.last, last)};
  };
  const char32_t last_low_escape = escapes_ascii() ? '~' : ' ' - 1;
  switch (place.mode) {
    case Place::kBackslash:
      return {{{0, last_low_escape}, {'"', '"'}, {'/', '/'}, {'<', '>'}, {'\\', '\\'}, {'~' + 1, kLastCode}}};
    case Place::kHex: {
      const Range units = completions(4 * place.left);
      const Range highs = clip(units, kHighSurrogates, kLowSurrogates - 1);
      const Range pairs = highs.first > highs.last
                              ? Range()
                              : Range{paired(highs.first, kLowSurrogates), paired(highs.last, kLastSurrogate)};
      return {clip(units, 0, last_low_escape), clip(units, '<', '>'), clip(units, '~' + 1, kLastCode), pairs};
    }
    case Place::kPairBackslash:
    case Place::kPairU:
      return {Range{paired(place.code, kLowSurrogates), paired(place.code, kLastSurrogate)}};
    case Place::kPairHex: {
      const Range units = completions(4 * place.left);
      const Range lows = clip({units.first & 0xFFFF, units.last & 0xFFFF}, kLowSurrogates, kLastSurrogate);
      const char32_t high = units.first >> 16;
      return {lows.first > lows.last ? Range() : Range{paired(high, lows.first), paired(high, lows.last)}};
    }
    default:  // not overlong
      return {clip(completions(6 * place.left),
                   place.mode == Place::kFourBytes    ? 0x10000
                   : place.mode == Place::kThreeBytes ? 0x800
                                                      : 0x80,
                   kLastCode)};
  }
}

}  // namespace tandem::schema
