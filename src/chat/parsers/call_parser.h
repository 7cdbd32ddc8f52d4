#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "chat/parsers/answer.h"
#include "chat/parsers/call_reader.h"

namespace tandem::call_parsing {

// Reads a run of call markup: blocks and calls with only white space between them. If the run has a complete call, its
// tags and its broken calls are dropped. If it has none, all of it is text.
class CallParser {
 public:
  // What comes before the run.
  struct Start {
    size_t position = 0;
    bool starts_line = false;
    bool starts_answer = false;
    bool may_be_quoted = false;  // in reasoning, code or quotes: its calls count only if they end the turn
  };

  // Whether a run can start with `c`. Most of those that could turn out to be empty.
  static bool may_start(char c, const Start& start, const Context& context);

  explicit CallParser(const Start& start);

  // Appends calls to `answer`. Returns true once the run is over.
  bool read(const Output& output, Context& context, Answer& answer);

  // Once it is over, the output from text_start() to end() is text.
  [[nodiscard]] size_t text_start() const { return has_calls_ ? unclosed_.value_or(end_) : start_.position; }
  [[nodiscard]] size_t end() const { return end_; }
  [[nodiscard]] bool has_calls() const { return has_calls_; }

 private:
  enum class State : uint8_t { kBetweenCalls, kInCall, kSkipping, kOver };
  // What has to follow before the calls are known to be meant. Until then they are held back.
  enum class Proof : uint8_t { kNone, kBlockTagOrEnd, kBlockCloser, kEnd };

  // Each returns false to wait for more output.
  bool read_between_calls(const Output& output, const Context& context, Answer& answer);
  bool read_call(const Output& output, Context& context, Answer& answer);
  bool skip_broken_call(const Output& output, const Context& context);

  Tag read_untagged_name(Lookahead& ahead, const Context& context) const;
  Tag read_glm_name(Lookahead& ahead, const ToolTypes& tools) const;
  // The bracket, brace, comma or backtick that it has moved past, or zero.
  char read_json_punctuation(Lookahead& ahead) const;
  // False if the tag is no part of the run.
  bool take_tag(const Tag& tag, size_t after, const Context& context, Answer& answer);
  void take_json_punctuation(char c, size_t after, const Context& context);
  void start_call(const Tag* opener, size_t position, const Context& context);
  void start_skipping(size_t limit);
  void release_calls(Answer& answer);
  void end_run(bool ends_turn, Answer& answer);

  Start start_;
  State state_ = State::kBetweenCalls;
  size_t read_;
  size_t end_;                      // of the markup so far
  std::optional<size_t> unclosed_;  // the start of markup that no closer or complete call has followed
  size_t skip_limit_ = 0;
  std::optional<CallReader> call_;
  bool has_calls_ = false;

  bool in_block_ = false;
  bool sure_of_block_ = false;  // its opener is the markup's own
  bool block_is_empty_ = false;
  bool in_list_ = false;
  bool in_fence_ = false;

  Proof proof_;
  Answer held_;
};

}  // namespace tandem::call_parsing
