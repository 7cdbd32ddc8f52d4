#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string_view>

namespace tandem {

// A pattern from tokenizer.json. Those are written for Oniguruma; this runs them on PCRE2. Safe from any thread.
class Regex {
 public:
  struct Match {
    size_t begin = 0;
    size_t end = 0;
  };

  // Throws Error for a pattern that can match nothing, or that the two libraries might read differently.
  explicit Regex(std::string_view pattern);
  static Regex literal(std::string_view text);

  // The first match at or after `from`. The text must be valid UTF-8.
  [[nodiscard]] std::optional<Match> find(std::string_view text, size_t from) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace tandem
