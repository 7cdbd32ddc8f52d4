#pragma once

#include <cstddef>
#include <cstdint>

namespace tandem {

// Follows Markdown byte by byte, to tell whether it is in inline code or a fenced block.
class CodeSpans {
 public:
  // Inline code ends with its line, so that a stray backtick does not reach far. A newline that `is_markup`, as part of
  // a quoted call, does not end it.
  void push(char c, bool is_markup = false);

  // Whether a byte that came next, other than a backtick, would be in code.
  [[nodiscard]] bool in_code() const;

 private:
  enum class State : uint8_t { kProse, kInline, kFenceOpening, kFenced, kFenceClosing };

  void end_marks();

  State state_ = State::kProse;
  bool line_is_blank_ = true;
  bool opened_line_ = false;  // the code's opener is the first thing on its line
  // The backticks or tildes that were pushed last, and those that opened the code.
  char mark_ = '\0';
  size_t marks_ = 0;
  char opening_mark_ = '\0';
  size_t opening_marks_ = 0;
};

}  // namespace tandem
