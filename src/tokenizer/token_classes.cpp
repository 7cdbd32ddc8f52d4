#include "tokenizer/token_classes.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <string>
#include <unordered_map>

#include "tokenizer/bpe.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

// NFKD without marks, in lower case, with one space for each run of spaces, tabs and line ends.
std::vector<utf8proc_int32_t> folded(std::string_view text) {
  constexpr size_t kLongestDecomposition = 18;
  std::vector<utf8proc_int32_t> codes(text.size() * kLongestDecomposition);
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the options are flags.
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | UTF8PROC_COMPAT | UTF8PROC_STRIPMARK);
  codes.resize(utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                                  codes.data(), std::ssize(codes), options));
  for (utf8proc_int32_t& code : codes)
    code = code == '\t' || code == '\r' || code == '\n' ? ' ' : utf8proc_tolower(code);
  const auto repeats = std::ranges::unique(codes, [](int left, int right) { return left == ' ' && right == ' '; });
  codes.erase(repeats.begin(), repeats.end());
  return codes;
}

std::string class_key(const Tokenizer& tokenizer, int32_t token) {
  std::string text = tokenizer.decode({&token, 1}, false);
  if (text.find("\uFFFD") != std::string::npos) return spelling_of(tokenizer.bytes(token));
  const std::vector<utf8proc_int32_t> codes = folded(text);
  if (codes == std::vector<utf8proc_int32_t>{' '}) return " ";
  const auto first = std::ranges::find_if_not(codes, utf8::is_space);
  if (first == codes.end()) return text;
  const auto last = std::find_if_not(codes.rbegin(), codes.rend(), utf8::is_space).base();

  // DeepSeek's code hides a lone space from trimming as this private character, so a real one also becomes a space.
  constexpr utf8proc_int32_t kHiddenSpace = 0xE000;
  std::string key;
  for (const utf8proc_int32_t code : std::span(first, last)) {
    std::array<utf8proc_uint8_t, 4> bytes{};
    key.append(bytes.begin(), bytes.begin() + utf8proc_encode_char(code == kHiddenSpace ? ' ' : code, bytes.data()));
  }
  return key;
}

}  // namespace

std::vector<int32_t> token_classes(const Tokenizer& tokenizer) {
  std::unordered_map<std::string, int32_t> numbers;
  std::vector<int32_t> classes(tokenizer.vocab_size());
  for (int32_t token = 0; token < tokenizer.vocab_size(); ++token) {
    classes[token] = numbers.try_emplace(class_key(tokenizer, token), numbers.size()).first->second;
  }
  return classes;
}

}  // namespace tandem
