#include "tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <cctype>
#include <cstdint>
#include <limits>
#include <string>

#include "base/error.h"

namespace tandem {
namespace {

bool is_punctuation(char c) { return std::ispunct(static_cast<unsigned char>(c)) != 0; }

// Rewrites a pattern for PCRE2, letting through only what is known to mean the same there.
class Translator {
 public:
  explicit Translator(std::string_view pattern) : rest_(pattern) {}

  std::string translate() {
    while (!rest_.empty()) {
      if (rest_[0] == '\\') {
        escape();
      } else if (in_class_) {
        class_member();
      } else {
        outside_class();
      }
    }
    return translated_;
  }

 private:
  [[noreturn]] void refuse(size_t size) const {
    fail("'{}' in a split pattern is not supported", rest_.substr(0, size));
  }

  void replace(size_t size, std::string_view text) {
    translated_ += text;
    rest_.remove_prefix(size);
  }

  void keep(size_t size) { replace(size, rest_.substr(0, size)); }

  [[nodiscard]] size_t size_through_brace() const {
    const size_t brace = rest_.find('}');
    if (brace == std::string_view::npos) refuse(3);
    return brace + 1;
  }

  void escape() {
    const char kind = rest_.size() > 1 ? rest_[1] : '\0';
    const bool braced = rest_.size() > 2 && rest_[2] == '{';
    if (kind == 's' || kind == 'S') {
      // PCRE2's \s also takes U+180E.
      replace(2, kind == 's' ? R"(\p{White_Space})" : R"(\P{White_Space})");
    } else if ((kind == 'p' || kind == 'P') && braced) {
      // Longer names are scripts, which PCRE2 would widen to their extensions.
      const size_t size = size_through_brace();
      const std::string_view name = rest_.substr(3, size - 4);
      replace(size, fmt::format("\\{}{{{}{}}}", kind, name.size() > 2 ? "sc:" : "", name));
    } else if (kind == 'u' && rest_.size() >= 6) {
      replace(6, fmt::format("\\x{{{}}}", rest_.substr(2, 4)));
    } else if (kind == 'x' && braced) {
      keep(size_through_brace());
    } else if (is_punctuation(kind) || std::string_view("dDfnrt ").find(kind) != std::string_view::npos) {
      keep(2);
    } else {
      refuse(2);
    }
  }

  void class_member() {
    if (rest_.starts_with("&&") || rest_[0] == '[') refuse(2);
    in_class_ = rest_[0] != ']';
    keep(1);
  }

  void outside_class() {
    if (rest_[0] == '^' || rest_[0] == '$') refuse(1);
    if (rest_.starts_with("(*") || rest_.starts_with("{,") || rest_.starts_with("[]")) refuse(2);
    if (rest_.starts_with("}+") || rest_.starts_with("}?")) refuse(2);
    if (rest_.starts_with("[^]") || (rest_.starts_with("(?") && !at_known_group())) refuse(3);
    in_class_ = rest_[0] == '[';
    keep(1);
  }

  [[nodiscard]] bool at_known_group() const {
    for (const char* opening : {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"}) {
      if (rest_.starts_with(opening)) return true;
    }
    return false;
  }

  std::string_view rest_;
  std::string translated_;
  bool in_class_ = false;
};

std::string pcre_message(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

}  // namespace

struct Regex::Compiled {
  Owned<pcre2_code> code{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> limits{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

Regex::Regex(std::string_view pattern) {
  const std::string translated = Translator(pattern).translate();
  auto compiled = std::make_shared<Compiled>();
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled->code.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(translated.data()), translated.size(),
                                     PCRE2_UTF | PCRE2_UCP, &error, &offset, nullptr));
  if (!compiled->code) fail("the split pattern '{}' is not supported: {}", pattern, pcre_message(error));

  uint32_t matches_empty = 0;
  pcre2_pattern_info(compiled->code.get(), PCRE2_INFO_MATCHEMPTY, &matches_empty);
  if (matches_empty != 0) fail("the split pattern '{}' can match empty text, which is not supported", pattern);

  // Where the system forbids generated code this fails, and PCRE2 interprets the pattern.
  pcre2_jit_compile(compiled->code.get(), PCRE2_JIT_COMPLETE);
  // Published patterns back up once for each space in a run, so a long run would pass the default limit.
  pcre2_set_match_limit(compiled->limits.get(), std::numeric_limits<int32_t>::max());
  compiled_ = std::move(compiled);
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (is_punctuation(c)) pattern += '\\';
    pattern += c;
  }
  return Regex(pattern);
}

std::optional<Regex::Match> Regex::find(std::string_view text, size_t from) const {
  thread_local const Owned<pcre2_match_data> data(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const int result = pcre2_match(compiled_->code.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                                 PCRE2_NO_UTF_CHECK, data.get(), compiled_->limits.get());
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail<BadRequest>("the tokenizer cannot split this text: {}", pcre_message(result));
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data.get());
  return Match{offsets[0], offsets[1]};
}

}  // namespace tandem
