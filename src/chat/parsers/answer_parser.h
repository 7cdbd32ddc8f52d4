#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "chat/parsers/call_parser.h"
#include "chat/parsers/code_spans.h"
#include "chat/templates/reasoning.h"

namespace tandem {

// Splits a model's output into reasoning, text and tool calls as it comes. The result does not depend on where the
// output was cut, and nothing is taken back.
class AnswerParser {
 public:
  struct Options {
    // Without it, reasoning stays in the text with its tags. `start` then still tells which calls are only drafts.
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
  [[nodiscard]] bool is_reasoning() const { return options_.reasoning && state_ == State::kReasoning; }

 private:
  using Output = call_parsing::Output;
  enum class State : uint8_t { kStart, kReasoning, kText };

  void read(Output::State output);
  void read_start(Output::State output);
  void read_reasoning(Output::State output);
  void read_text_and_calls(const Output& output);
  // Passes on text up to where calls may start, and says whether there is such a place.
  bool find_calls(const Output& output);
  void end_calls();

  // Each passes on the output from read_ to `end`.
  void pass_tag(size_t end);
  void pass(size_t end);
  void follow(char c, bool is_markup);
  void add(std::string_view text);

  Options options_;
  State state_;
  Answer answer_;
  std::string output_;
  size_t read_ = 0;
  size_t reasoning_end_ = 0;  // the reasoning's closer does not start before this
  std::string_view skipped_;  // characters that are dropped until others come
  size_t held_newlines_ = 0;  // dropped if a marker follows

  call_parsing::Context context_;
  std::optional<call_parsing::CallParser> calls_;
  CodeSpans code_;
  bool starts_line_ = true;
  bool starts_answer_ = true;
};

}  // namespace tandem
