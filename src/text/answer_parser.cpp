#include "text/answer_parser.h"

#include <algorithm>
#include <utility>

#include "text/python_text.h"

namespace tandem {
namespace {

constexpr std::string_view kWhiteSpace = " \t\r\n";

}  // namespace

AnswerParser::AnswerParser(Options options)
    : options_(std::move(options)),
      state_(options_.reasoning ? State::kStart : State::kText),
      skipped_(options_.reasoning && options_.reasoning->trims_newlines ? "\n" : "") {}

void AnswerParser::push(std::string_view text) {
  unread_ += text;
  for (bool moved = true; moved;) {
    moved = state_ == State::kStart       ? read_start()
            : state_ == State::kReasoning ? read_reasoning()
            : state_ == State::kText      ? read_text()
                                          : read_calls();
  }
}

void AnswerParser::finish(bool /*ends_turn*/) {
  if (state_ == State::kCalls) end_calls(calls_->finish(answer_));
  const bool reasoning = is_reasoning() || (state_ == State::kStart && options_.start == ReasoningStart::kInside);
  const AnswerPart::Kind kind = reasoning ? AnswerPart::kReasoning : AnswerPart::kText;
  add(kind, std::string(std::exchange(held_newlines_, 0), '\n') + std::exchange(unread_, {}));
}

bool AnswerParser::read_start() {
  const auto opening = read_opening(unread_, options_.start);
  if (!opening) return false;
  unread_.erase(0, opening->tag_bytes);
  state_ = opening->reasons ? State::kReasoning : State::kText;
  return true;
}

bool AnswerParser::read_reasoning() {
  const bool trims = options_.reasoning->trims_newlines;
  if (!pass_until(kReasoningClose, AnswerPart::kReasoning, trims)) return false;
  unread_.erase(0, kReasoningClose.size());
  held_newlines_ = 0;
  skipped_ = trims ? "\n" : "";
  state_ = State::kText;
  return true;
}

bool AnswerParser::read_text() {
  if (options_.calls == nullptr) {
    add(AnswerPart::kText, std::exchange(unread_, {}));
    return false;
  }
  if (!pass_until(options_.calls->trigger(), AnswerPart::kText, !options_.calls->lead.empty())) return false;
  calls_.emplace(*options_.calls, *options_.types);
  state_ = State::kCalls;
  return true;
}

bool AnswerParser::read_calls() {
  const CallParser::Outcome outcome = calls_->push(std::exchange(unread_, {}), answer_);
  if (outcome == CallParser::Outcome::kMore) return false;
  end_calls(outcome);
  return true;
}

void AnswerParser::end_calls(CallParser::Outcome outcome) {
  const bool closed = outcome == CallParser::Outcome::kClosed;
  if (closed || calls_->completed_a_call()) {
    held_newlines_ = 0;
    skipped_ = kWhiteSpace;
  }
  if (!closed) add(AnswerPart::kText, calls_->broken_markup());
  unread_ = calls_->rest();
  state_ = State::kText;
}

bool AnswerParser::pass_until(std::string_view marker, AnswerPart::Kind kind, bool holds_newlines) {
  const std::string_view unread = unread_;
  size_t end = unread.find(marker);
  const bool found = end != std::string_view::npos;
  if (!found) {
    end = unread.size() - std::min(unread.size(), marker.size() - 1);
    while (!marker.starts_with(unread.substr(end))) ++end;
  }
  add(kind, unread.substr(0, end), holds_newlines);
  unread_.erase(0, end);
  return found;
}

void AnswerParser::add(AnswerPart::Kind kind, std::string_view text, bool holds_newlines) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(skipped_)));
  if (text.empty()) return;
  skipped_ = {};
  const size_t settled = holds_newlines ? text.find_last_not_of('\n') + 1 : text.size();
  if (settled > 0) {
    if (answer_.empty() || answer_.back().kind != kind) answer_.push_back({kind});
    answer_.back().text.append(std::exchange(held_newlines_, 0), '\n').append(text.substr(0, settled));
  }
  held_newlines_ += text.size() - settled;
}

}  // namespace tandem
