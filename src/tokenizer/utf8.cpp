#include "tokenizer/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"

namespace tandem::utf8 {
namespace {

constexpr char32_t kReplacement = 0xFFFD;

enum class State : uint8_t { kValid, kUnfinished, kBroken };

struct Scan {
  State state;
  Character character;  // unless valid, the size is that of the longest start of a valid character, or one
};

bool is_ascii(char byte) { return static_cast<uint8_t>(byte) < 0x80; }

Scan scan(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return {State::kValid, {lead, 1}};
  if (lead < 0xC2 || lead > 0xF4) return {State::kBroken, {kReplacement, 1}};
  size_t size = 2;
  if (lead >= 0xE0) size = lead >= 0xF0 ? 4 : 3;

  // The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF.
  uint8_t low = 0x80;
  uint8_t high = 0xBF;
  if (lead == 0xE0) low = 0xA0;
  if (lead == 0xF0) low = 0x90;
  if (lead == 0xED) high = 0x9F;
  if (lead == 0xF4) high = 0x8F;

  char32_t code = lead & (0x7FU >> size);
  for (size_t i = 1; i < size; ++i) {
    if (i == text.size()) return {State::kUnfinished, {kReplacement, i}};
    const auto byte = static_cast<uint8_t>(text[i]);
    if (byte < low || byte > high) return {State::kBroken, {kReplacement, i}};
    code = code << 6 | (byte & 0x3FU);
    low = 0x80;
    high = 0xBF;
  }
  return {State::kValid, {code, size}};
}

int combining_class(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// utf8proc's own decomposition orders marks in quadratic time.
std::vector<int32_t> decompose(std::string_view text) {
  std::vector<int32_t> codes;
  while (!text.empty()) {
    const Character character = first(text);
    std::array<int32_t, 8> parts{};
    const auto count = utf8proc_decompose_char(static_cast<int32_t>(character.code), parts.data(), parts.size(),
                                               UTF8PROC_DECOMPOSE, nullptr);
    ensure(count > 0 && count <= std::ssize(parts), "a character decomposes into at most eight");
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
    text.remove_prefix(character.size);
  }
  const auto is_mark = [](int32_t code) { return combining_class(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto begin = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(begin, codes.end(), is_mark);
    if (end - begin > 1) std::ranges::stable_sort(begin, end, {}, combining_class);
  }
  return codes;
}

void append_composed(std::span<int32_t> codes, std::string& text) {
  // utf8proc takes this vowel for an empty final consonant, and drops it after a Hangul syllable.
  constexpr int32_t kJungseongOYae = 0x11A7;
  for (auto begin = codes.begin(); begin != codes.end();) {
    const auto end = std::find(begin + 1, codes.end(), kJungseongOYae);
    const auto count = utf8proc_normalize_utf32(&*begin, end - begin,
                                                static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE));
    for (const int32_t code : std::span(begin, begin + count)) {
      std::array<uint8_t, 4> bytes{};
      const auto size = utf8proc_encode_char(code, bytes.data());
      text.append(bytes.begin(), bytes.begin() + size);
    }
    begin = end;
  }
}

// Works in blocks, as code points take up to six times the text's memory. A block ends before a character that starts
// with no mark. Only the one before could compose with that, so it is done again.
void append_normalized(std::string_view run, std::string& normal) {
  constexpr size_t kBlockBytes = 4096;
  std::string block;
  while (!run.empty()) {
    size_t size = 0;
    while (size < run.size()) {
      const size_t next = first(run.substr(size)).size;
      if (size >= kBlockBytes && combining_class(decompose(run.substr(size, next)).front()) == 0) break;
      size += next;
    }
    std::vector<int32_t> codes = decompose(block.append(run.substr(0, size)));
    append_composed(codes, normal);
    run.remove_prefix(size);
    if (run.empty()) return;
    block = normal.substr(normal.size() - last(normal).size);
    normal.resize(normal.size() - block.size());
  }
}

}  // namespace

Character first(std::string_view text) { return scan(text).character; }

Character last(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(4, text.size()); ++size) {
    const auto [state, character] = scan(text.substr(text.size() - size));
    if (state == State::kValid && character.size == size) return character;
  }
  return {kReplacement, 1};
}

bool is_valid(std::string_view text) {
  while (!text.empty()) {
    const auto [state, character] = scan(text);
    if (state != State::kValid) return false;
    text.remove_prefix(character.size);
  }
  return true;
}

std::string take_text(std::string& bytes, bool more_may_follow) {
  std::string text;
  std::string_view rest = bytes;
  while (!rest.empty()) {
    const auto [state, character] = scan(rest);
    if (state == State::kUnfinished && more_may_follow) break;
    text += state == State::kValid ? rest.substr(0, character.size) : "\uFFFD";
    rest.remove_prefix(character.size);
  }
  bytes.erase(0, bytes.size() - rest.size());
  return text;
}

bool is_space(char32_t code) {
  if ((code >= '\t' && code <= '\r') || code == 0x85) return true;
  const auto category = utf8proc_category(static_cast<int32_t>(code));
  return category == UTF8PROC_CATEGORY_ZS || category == UTF8PROC_CATEGORY_ZL || category == UTF8PROC_CATEGORY_ZP;
}

std::string nfc(std::string_view text) {
  std::string normal;
  normal.reserve(text.size());
  // Nothing composes with what precedes an ASCII character, so only the last of an ASCII run can change.
  for (const auto* done = text.begin(); done != text.end();) {
    const auto* begin = std::find_if_not(done, text.end(), is_ascii);
    const auto* end = std::find_if(begin, text.end(), is_ascii);
    if (begin != done) --begin;
    normal.append(done, begin);
    append_normalized({begin, end}, normal);
    done = end;
  }
  return normal;
}

}  // namespace tandem::utf8
