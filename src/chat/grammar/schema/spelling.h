#pragma once

// Reads the strings of a language byte by byte, as UTF-8 or as the inside of a JSON string.

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "chat/grammar/schema/automaton.h"

namespace tandem::schema {

// Finds markers in a stream of bytes.
class Guard {
 public:
  static constexpr uint8_t kFound = 255;

  // Guards are shared and live for ever, so the markers must not come from a client. Null if there are none.
  static const Guard* of(const std::vector<std::string_view>& markers);

  // From state 0 on.
  [[nodiscard]] uint8_t next(uint8_t state, uint8_t byte) const { return table_[state][byte]; }
  [[nodiscard]] bool finds(std::string_view text) const;

 private:
  explicit Guard(const std::vector<std::string_view>& markers);

  std::vector<std::array<uint8_t, 256>> table_;
};

// A position in a string.
struct Place {
  enum Mode : uint8_t {
    kBetween,
    kTwoBytes,
    kThreeBytes,
    kFourBytes,
    kBackslash,
    kHex,
    kPairBackslash,
    kPairU,
    kPairHex
  };

  int state = 0;      // of the automaton
  uint32_t code = 0;  // what has been read of a character, or else the last character
  Mode mode = kBetween;
  uint8_t left = 0;  // bytes or digits
  uint8_t guard = 0;

  auto operator<=>(const Place&) const = default;
};

struct Spelling {
  Language language;
  bool is_json = false;
  const Guard* guard = nullptr;  // optional: what the bytes must not contain

  auto operator<=>(const Spelling&) const = default;

  // Whether the string can go on with the byte. `is_open(state)` says whether one more character may lead there.
  template <class IsOpen>
  bool read(Place& place, uint8_t byte, const IsOpen& is_open) const {
    if (guard != nullptr) place.guard = guard->next(place.guard, byte);
    if (place.guard == Guard::kFound) return false;
    if (place.mode == Place::kBetween && byte < 0x80 && !(is_json && (byte < ' ' || byte == '"' || byte == '\\'))) {
      place.code = byte;
    } else if (!decode(place, byte)) {
      return false;
    }
    if (place.mode != Place::kBetween) {
      return std::ranges::any_of(candidates(place),
                                 [&](const Range& range) { return reaches(place.state, range, is_open); });
    }
    place.state = language->next(place.state, place.code);
    return place.state >= 0 && is_open(place.state);
  }

  struct Range {
    char32_t first = 1;
    char32_t last = 0;
  };

  // Whether some character of the range can come next.
  template <class IsOpen>
  [[nodiscard]] bool reaches(int state, Range range, const IsOpen& is_open) const {
    if (range.first > range.last) return false;
    const std::vector<Automaton::Edge>& edges = language->states[state].edges;
    for (auto edge = std::ranges::lower_bound(edges, range.first, {}, &Automaton::Edge::last);
         edge != edges.end() && edge->first <= range.last; ++edge) {
      if (is_open(edge->next)) return true;
    }
    return false;
  }

 private:
  // Takes one byte of a character that has several.
  bool decode(Place& place, uint8_t byte) const;
  // What an unfinished character may still become.
  [[nodiscard]] std::array<Range, 6> candidates(const Place& place) const;
  // Only free strings may spell printable ASCII as \u0041. Elsewhere a model would use that to dodge a mask. But <, =
  // and > can always be escaped, to get past a guard.
  [[nodiscard]] bool escapes_ascii() const { return language == all_strings(); }
};

}  // namespace tandem::schema
