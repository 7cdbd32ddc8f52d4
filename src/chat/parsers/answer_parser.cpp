#include "chat/parsers/answer_parser.h"

#include <algorithm>
#include <utility>

namespace tandem {

using call_parsing::CallParser;

AnswerParser::AnswerParser(Options options)
    : options_(std::move(options)),
      state_(options_.reasoning || options_.start != ReasoningStart::kOver ? State::kStart : State::kText),
      skipped_(options_.reasoning && options_.reasoning->trims_newlines ? "\n" : ""),
      context_{options_.calls, options_.types.get(), options_.constrained} {}

void AnswerParser::push(std::string_view text) {
  output_ += text;
  read(Output::kGrowing);
}

void AnswerParser::finish(bool ends_turn) {
  read(ends_turn ? Output::kEndsTurn : Output::kCutOff);
  add({});
}

void AnswerParser::read(Output::State output) {
  if (state_ == State::kStart) read_start(output);
  if (state_ == State::kReasoning) read_reasoning(output);
  if (state_ == State::kText) read_text_and_calls({output_, output});
}

void AnswerParser::read_start(Output::State output) {
  const auto opening = read_opening(output_, options_.start);
  if (!opening && output == Output::kGrowing) return;
  const auto [reasons, tag_bytes] = opening.value_or(OutputOpening{options_.start == ReasoningStart::kInside, 0});
  state_ = reasons ? State::kReasoning : State::kText;
  pass_tag(tag_bytes);
}

// Whatever comes before the closer is reasoning, so a call there counts only if the turn ends first.
void AnswerParser::read_reasoning(Output::State output) {
  const std::string_view text = output_;
  const size_t closer = text.find(kReasoningClose, reasoning_end_);
  if (closer == std::string_view::npos) {
    reasoning_end_ = text.size() - (output == Output::kGrowing ? std::min(text.size(), kReasoningClose.size() - 1) : 0);
    while (!kReasoningClose.starts_with(text.substr(reasoning_end_))) ++reasoning_end_;
    read_text_and_calls({text.substr(0, reasoning_end_), output});
    return;
  }
  calls_.reset();
  pass(closer);
  const bool trims = options_.reasoning && options_.reasoning->trims_newlines;
  if (trims) held_newlines_ = 0;
  add({});
  pass_tag(closer + kReasoningClose.size());
  skipped_ = trims ? "\n" : "";
  state_ = State::kText;
  code_ = {};
  starts_line_ = starts_answer_ = true;
}

void AnswerParser::read_text_and_calls(const Output& output) {
  if (options_.calls == nullptr) return pass(output.text.size());
  while ((calls_ || find_calls(output)) && calls_->read(output, context_, answer_)) end_calls();
}

bool AnswerParser::find_calls(const Output& output) {
  size_t position = read_;
  for (; position < output.text.size(); ++position) {
    const char c = output.text[position];
    if (c == '<' || starts_line_) {
      const bool after_quote = position > 0 && (output.text[position - 1] == '"' || output.text[position - 1] == '\'');
      const bool quoted = state_ == State::kReasoning || (!options_.constrained && (after_quote || code_.in_code()));
      const CallParser::Start start{position, starts_line_, starts_answer_, quoted};
      if (!call_parsing::is_blank(c) && CallParser::may_start(c, start, context_)) {
        calls_.emplace(start);
        break;
      }
    }
    follow(c, /*is_markup=*/false);
  }
  pass(position);
  return calls_.has_value();
}

void AnswerParser::end_calls() {
  const size_t end = std::max(calls_->end(), read_ + 1);
  if (calls_->has_calls()) {
    held_newlines_ = 0;
    skipped_ = " \t\r\n";
    code_ = {};
    starts_line_ = true;
    starts_answer_ = false;
  }
  for (size_t position = read_ = calls_->text_start(); position < end; ++position)
    follow(output_[position], /*is_markup=*/true);
  pass(end);
  calls_.reset();
}

void AnswerParser::follow(char c, bool is_markup) {
  code_.push(c, is_markup);
  starts_answer_ &= call_parsing::is_blank(c);
  starts_line_ = c == '\n' || (starts_line_ && call_parsing::is_blank(c));
}

void AnswerParser::pass_tag(size_t end) {
  if (!options_.reasoning) pass(end);
  read_ = end;
}

void AnswerParser::pass(size_t end) {
  std::string_view text = std::string_view(output_).substr(read_, end - read_);
  read_ = end;
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(skipped_)));
  if (text.empty()) return;
  skipped_ = {};
  const bool holds_newlines = (is_reasoning() && options_.reasoning->trims_newlines) ||
                              (options_.calls != nullptr && !options_.calls->lead.empty());
  const size_t settled = holds_newlines ? text.find_last_not_of('\n') + 1 : text.size();
  if (settled > 0) add(text.substr(0, settled));
  held_newlines_ += text.size() - settled;
}

// After the newlines that were held.
void AnswerParser::add(std::string_view text) {
  if (text.empty() && held_newlines_ == 0) return;
  const AnswerPart::Kind kind = is_reasoning() ? AnswerPart::kReasoning : AnswerPart::kText;
  if (answer_.empty() || answer_.back().kind != kind) answer_.push_back({kind});
  answer_.back().text.append(std::exchange(held_newlines_, 0), '\n').append(text);
}

}  // namespace tandem
