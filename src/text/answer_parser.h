#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "text/call_parser.h"

namespace tandem {

// Parts a model's output into reasoning, text and tool calls as it comes. The result does not depend on where the
// output was cut, and nothing is taken back.
class AnswerParser {
 public:
  struct Options {
    std::optional<ReasoningMarkup> reasoning;
    ReasoningStart start = ReasoningStart::kOver;
    const CallMarkup* calls = nullptr;  // optional
    std::shared_ptr<const ToolTypes> types;
    bool constrained = false;  // a grammar shapes the output, so only the markup that it enforces starts a call
  };

  explicit AnswerParser(Options options);

  void push(std::string_view text);
  // Call once at the end, for what was held back. `ends_turn` is false if the model was interrupted, by the length
  // limit, a stop string or an abort. A call that lacks its closing tags is then incomplete.
  void finish(bool ends_turn = true);

  [[nodiscard]] const Answer& answer() const { return answer_; }
  [[nodiscard]] bool is_reasoning() const { return state_ == State::kReasoning; }

 private:
  enum class State : uint8_t { kStart, kReasoning, kText, kCalls };

  // Each returns whether it has moved to another state.
  bool read_start();
  bool read_reasoning();
  bool read_text();
  bool read_calls();
  void end_calls(CallParser::Outcome outcome);

  // Passes on the text before `marker`, and says whether that has come.
  bool pass_until(std::string_view marker, AnswerPart::Kind kind, bool holds_newlines);
  void add(AnswerPart::Kind kind, std::string_view text, bool holds_newlines = false);

  Options options_;
  State state_;
  Answer answer_;
  std::string unread_;
  std::string_view skipped_;  // characters that are dropped until others come
  size_t held_newlines_ = 0;  // dropped if a marker follows
  std::optional<CallParser> calls_;
};

}  // namespace tandem
