#include "chat/parsers/code_spans.h"

#include <cctype>

namespace tandem {

void CodeSpans::push(char c, bool is_markup) {
  if (marks_ > 0 && c != mark_) end_marks();
  if (c == '`' || c == '~') {
    mark_ = c;
    ++marks_;
    return;
  }
  const bool is_space = c == ' ' || c == '\t' || c == '\r';
  line_is_blank_ = c == '\n' || (line_is_blank_ && is_space);
  if (c == '\n') {
    if (state_ == State::kFenceClosing || (state_ == State::kInline && !is_markup)) state_ = State::kProse;
    if (state_ == State::kFenceOpening) state_ = State::kFenced;
  } else if (state_ == State::kFenceClosing && !is_space) {
    state_ = State::kFenced;
  } else if (state_ == State::kFenceOpening && !opened_line_ && std::isalnum(static_cast<unsigned char>(c)) == 0) {
    state_ = State::kInline;  // after prose, only a language's name may follow a fence
  }
}

void CodeSpans::end_marks() {
  constexpr size_t kFenceMarks = 3;
  const bool as_opened = mark_ == opening_mark_;
  if (state_ == State::kProse) {
    if (mark_ == '`' || (line_is_blank_ && marks_ >= kFenceMarks))
      state_ = marks_ >= kFenceMarks ? State::kFenceOpening : State::kInline;
    opening_mark_ = mark_;
    opening_marks_ = marks_;
    opened_line_ = line_is_blank_;
  } else if (state_ == State::kFenced || state_ == State::kFenceClosing) {
    state_ = as_opened && marks_ >= opening_marks_ ? State::kFenceClosing : State::kFenced;
  } else if (as_opened && marks_ == opening_marks_) {
    state_ = State::kProse;
  }
  marks_ = 0;
  line_is_blank_ = false;
}

bool CodeSpans::in_code() const {
  CodeSpans settled = *this;
  if (marks_ > 0) settled.end_marks();
  return settled.state_ != State::kProse;
}

}  // namespace tandem
