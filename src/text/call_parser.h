#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/answer.h"
#include "text/argument_types.h"
#include "text/markup.h"

namespace tandem {

// Reads one block of tool calls, from its trigger on, and turns their arguments into JSON as they come.
class CallParser {
 public:
  enum class Outcome : uint8_t { kMore, kClosed, kBroken };

  // Both must outlive it.
  CallParser(const CallMarkup& markup, const ToolTypes& types) : markup_(&markup), types_(&types) {}

  Outcome push(std::string_view text, Answer& answer);
  // The output has ended.
  Outcome finish(Answer& answer);

  // Once the outcome is not kMore: the markup that belongs to no complete call, and what follows it.
  [[nodiscard]] std::string_view broken_markup() const { return std::string_view(text_).substr(0, read_); }
  [[nodiscard]] std::string_view rest() const { return std::string_view(text_).substr(read_); }
  [[nodiscard]] bool completed_a_call() const { return completed_a_call_; }

 private:
  enum class State : uint8_t { kBlock, kCall, kName, kArgument, kKey, kValue, kJson, kCallClose };
  // Of trying to read on.
  enum class Step : uint8_t { kDone, kWait, kFail, kClose };

  Step advance(Answer& answer);
  Step expect(std::string_view marker, State next);
  Step read_call();
  Step read_name(Answer& answer);
  Step read_argument(AnswerPart& call);
  Step read_key(AnswerPart& call);
  Step read_value(AnswerPart& call);
  Step value_ends_at(size_t position, size_t& after) const;
  Step read_json(AnswerPart& call);
  Step close_call(AnswerPart& call);

  // The position moves past a marker that is there.
  Step match(std::string_view marker, size_t& position) const;
  Step read_word(size_t& position, std::string& word) const;

  const CallMarkup* markup_;
  const ToolTypes* types_;
  State state_ = State::kBlock;
  std::string text_;  // since the last complete call
  size_t read_ = 0;
  bool completed_a_call_ = false;

  ArgumentType type_;
  size_t value_start_ = 0;
  bool streaming_string_ = false;
  // In JSON arguments.
  int depth_ = 0;
  bool in_string_ = false;
  bool escaped_ = false;
};

}  // namespace tandem
