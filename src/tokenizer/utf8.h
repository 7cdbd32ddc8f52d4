#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tandem::utf8 {

struct Character {
  char32_t code = 0;
  size_t size = 0;  // in bytes
};

// Of text that is not empty. A byte that belongs to no valid character reads as U+FFFD.
Character first(std::string_view text);
Character last(std::string_view text);

bool is_valid(std::string_view text);

// Removes the bytes and returns them as valid text, with one U+FFFD for each broken character, as Python and Rust do.
// If more may follow, an unfinished character at the end stays behind.
std::string take_text(std::string& bytes, bool more_may_follow);

// Unicode's White_Space property.
bool is_space(char32_t code);

// Normalisation form C of valid text.
std::string nfc(std::string_view text);

}  // namespace tandem::utf8
