#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "chat/templates/reasoning.h"
#include "tokenizer/tokenizer.h"

namespace tandem {

inline constexpr size_t kMaxStopStrings = 64;
inline constexpr size_t kMaxStopStringBytes = 1024;

struct OutputOptions {
  bool skip_special_tokens = true;
  std::vector<int32_t> kept_tokens;  // special ones that are not skipped
  std::vector<std::string> stop;     // matched against the text, so a skipped token never matches
  bool no_stop_trim = false;         // keeps the matched stop string in the text
  // If set, stop strings apply only to the text after the reasoning. Both are as AnswerParser takes them.
  std::optional<ReasoningMarkup> reasoning;
  ReasoningStart reasoning_start = ReasoningStart::kOver;
};

// Turns one sequence's tokens into text as they arrive. Every returned piece is valid UTF-8 and is never taken back.
// Together they equal Tokenizer::decode, cut at the stop string that ends first (the longest, if several do).
class Detokenizer {
 public:
  // Throws BadRequest for a stop string that is empty or not UTF-8, or beyond the limits above.
  Detokenizer(Tokenizer tokenizer, OutputOptions options);

  // The text that this token settles, often none. Nothing more comes after a stop string has matched.
  std::string push(int32_t token);

  // Call once after the last token, for the text that was held back.
  std::string finish();

  [[nodiscard]] const std::optional<std::string>& matched_stop() const { return matched_stop_; }

 private:
  // Knuth-Morris-Pratt state for one stop string.
  struct Stop {
    explicit Stop(std::string stop);
    void advance(char byte);

    std::string text;
    std::vector<size_t> border;  // [n]: the longest proper prefix of text[0, n) that is also its suffix
    size_t matched = 0;
  };

  // kMargin is the newlines after the reasoning, which are no part of the answer.
  enum class Phase : uint8_t { kOpening, kReasoning, kMargin, kAnswer };

  std::string settle(const std::string& text, bool last);
  // Removes from unread_, and returns, the text to which stop strings do not apply.
  std::string take_reasoning(bool last);
  std::string match_stops(const std::string& text);

  Tokenizer tokenizer_;
  bool skip_special_tokens_;
  std::vector<int32_t> kept_tokens_;
  bool no_stop_trim_;
  std::vector<Stop> stops_;
  ReasoningStart reasoning_start_;
  bool trims_newlines_;
  Phase phase_;
  Stop reasoning_close_{std::string(kReasoningClose)};
  std::string partial_character_;
  std::string unread_;  // the start of the output, until it shows whether the model reasons
  std::string held_;    // may yet turn out to start a stop string
  std::optional<std::string> matched_stop_;
};

}  // namespace tandem
