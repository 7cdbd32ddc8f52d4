#include "chat/parsers/call_parser.h"

#include <algorithm>
#include <iterator>

namespace tandem::call_parsing {
namespace {

// How much text may come between a block's opener and its first call.
constexpr size_t kMaxNoiseBytes = 64;

}  // namespace

bool CallParser::may_start(char c, const Start& start, const Context& context) {
  if (c == '<') return true;
  // Where the block's opener is also the call's, a call that lacks it starts with JSON or a name.
  if (!start.starts_line || start.may_be_quoted || context.constrained) return false;
  if (context.dialect() == CallDialect::kGlm) return context.tools->has_name_starting({&c, 1});
  return (c == '{' || c == '[') &&
         (context.dialect() == CallDialect::kHermes || context.dialect() == CallDialect::kGranite);
}

CallParser::CallParser(const Start& start)
    : start_(start),
      read_(start.position),
      end_(start.position),
      proof_(start.may_be_quoted ? Proof::kEnd : Proof::kNone) {}

bool CallParser::read(const Output& output, Context& context, Answer& answer) {
  if (context.constrained && read_ == start_.position) {
    Lookahead ahead(output, read_);
    if (!ahead.take(context.markup->trigger())) return !ahead.starved();
  }
  while (state_ != State::kOver) {
    const bool goes_on = state_ == State::kBetweenCalls ? read_between_calls(output, context, answer)
                         : state_ == State::kInCall     ? read_call(output, context, answer)
                                                        : skip_broken_call(output, context);
    if (!goes_on) return false;
  }
  has_calls_ &= proof_ == Proof::kNone;
  return true;
}

bool CallParser::read_between_calls(const Output& output, const Context& context, Answer& answer) {
  while (read_ < output.text.size() && is_blank(output.text[read_])) ++read_;
  Lookahead ahead(output, read_);
  const bool at_end = ahead.at_end();
  Tag tag = read_tag(ahead, context.dialect());
  if (tag.kind == Tag::kNone) tag = read_untagged_name(ahead, context);
  const char punctuation = tag.kind == Tag::kNone ? read_json_punctuation(ahead) : '\0';
  if (ahead.starved()) return false;

  if (punctuation != '\0') {
    take_json_punctuation(punctuation, ahead.position(), context);
  } else if (!take_tag(tag, ahead.position(), context, answer)) {
    const bool unmistakable = start_.starts_line || uses_token_tags(context.dialect());
    if (!at_end && block_is_empty_ && unmistakable && proof_ == Proof::kNone) {
      start_skipping(read_ + kMaxNoiseBytes);
    } else {
      end_run(at_end && output.state == Output::kEndsTurn, answer);
    }
  }
  return true;
}

Tag CallParser::read_untagged_name(Lookahead& ahead, const Context& context) const {
  Tag tag;
  if (context.dialect() == CallDialect::kGlm) {
    tag = read_glm_name(ahead, *context.tools);
  } else if (uses_token_tags(context.dialect()) && in_block_) {
    tag = read_name_and_separator(ahead, context.dialect());
    if (tag.loose) tag = {};
  }
  if (tag.kind == Tag::kNone) ahead.move_to(read_);
  return tag;
}

Tag CallParser::read_glm_name(Lookahead& ahead, const ToolTypes& tools) const {
  if (!block_is_empty_) {
    // Tried on a copy, so that the first word of a line waits only if it can become a tool's name.
    Lookahead probe = ahead;
    if (!tools.has_name_starting(read_name(probe))) return {};
  }
  const std::string_view name = read_name(ahead);
  if (name.empty()) return {};
  const size_t after_name = ahead.position();
  ahead.skip_blanks();
  const bool before_json = ahead.peek() == '{';
  const Tag::Kind next = read_tag(ahead, CallDialect::kGlm).kind;
  ahead.move_to(after_name);

  const bool declared = tools.find(declared_name(name, tools)) != nullptr;
  // Prose such as "between <tool_call> and </tool_call>" is no call.
  const bool closes = next == Tag::kBlockClose && (declared || (read_ == end_ && start_.starts_line));
  const bool is_call = next == Tag::kKey || closes || (block_is_empty_ && (declared || before_json));
  return is_call ? Tag{Tag::kCallOpen, std::string(name)} : Tag{};
}

char CallParser::read_json_punctuation(Lookahead& ahead) const {
  const char c = ahead.peek();
  if (c == '`') return (in_fence_ ? ahead.take("```") : block_is_empty_ && read_json_fence(ahead)) ? c : '\0';
  const bool untagged = read_ == start_.position;
  const bool fits = c == '{'   ? in_block_ || in_list_ || untagged
                    : c == '[' ? (block_is_empty_ && !in_list_) || untagged
                               : in_list_ && (c == ',' || c == ']');
  return fits && ahead.take({&c, 1}) ? c : '\0';
}

bool CallParser::take_tag(const Tag& tag, size_t after, const Context& context, Answer& answer) {
  const bool is_first = read_ == start_.position;
  const bool closes = tag.kind == Tag::kOtherClose ? in_block_ || tag.name.empty() : tag.closes();
  if (!tag.opens() && (!closes || is_first)) return false;
  if (tag.opens() && proof_ == Proof::kBlockCloser) return false;  // the JSON before it was only shown

  unclosed_ = closes ? std::nullopt : std::optional(unclosed_.value_or(read_));
  read_ = end_ = after;
  if (tag.kind == Tag::kCallOpen && !tag.name.empty()) {
    // In the middle of a line, and with no block around it, it may well be part of a sentence.
    if (is_first && !start_.starts_line && proof_ == Proof::kNone) proof_ = Proof::kBlockTagOrEnd;
    start_call(&tag, after, context);
  } else if (tag.opens() || tag.kind == Tag::kBlockClose) {
    in_block_ = block_is_empty_ = tag.opens();
    sure_of_block_ = in_block_ && !tag.loose;
    in_list_ = false;
    if (proof_ == Proof::kBlockCloser || proof_ == Proof::kBlockTagOrEnd) release_calls(answer);
  } else {
    block_is_empty_ = false;
  }
  return true;
}

void CallParser::take_json_punctuation(char c, size_t after, const Context& context) {
  const bool is_granite = context.dialect() == CallDialect::kGranite;
  // JSON with no tag at all is a call only as the whole of an answer of Granite's, which often leaves the tag out.
  if (read_ == start_.position)
    proof_ = is_granite && start_.starts_answer ? Proof::kBlockTagOrEnd : Proof::kBlockCloser;
  if (c == '{' || c == '[') unclosed_ = unclosed_.value_or(read_);
  read_ = end_ = after;
  if (c == '{') start_call(nullptr, after, context);
  if (c == '`') in_fence_ = !in_fence_;
  if (c == '[' || c == ']') in_list_ = c == '[';
  if (c == ']' && is_granite) in_block_ = sure_of_block_ = block_is_empty_ = false;
}

void CallParser::start_call(const Tag* opener, size_t position, const Context& context) {
  call_.emplace(position, opener, CallReader::Setting{sure_of_block_, proof_ != Proof::kNone, start_.starts_line},
                context);
  block_is_empty_ = false;
  state_ = State::kInCall;
}

bool CallParser::read_call(const Output& output, Context& context, Answer& answer) {
  const CallReader::Status status = call_->read(output, context, proof_ == Proof::kNone ? answer : held_);
  if (status == CallReader::Status::kMore) return false;
  read_ = end_ = call_->position();
  if (status == CallReader::Status::kComplete) {
    has_calls_ = true;
    unclosed_.reset();
    state_ = State::kBetweenCalls;
  } else if (in_block_ && proof_ == Proof::kNone) {
    start_skipping(std::string_view::npos);
  } else {
    state_ = State::kOver;
  }
  return true;
}

void CallParser::start_skipping(size_t limit) {
  skip_limit_ = limit;
  block_is_empty_ = false;
  state_ = State::kSkipping;
}

// Up to its closer or the next call. A new block or Markdown code shows that this was prose, which ends the run.
bool CallParser::skip_broken_call(const Output& output, const Context& context) {
  for (; read_ < std::min(output.text.size(), skip_limit_); ++read_) {
    const char c = output.text[read_];
    if (c == '`' && !uses_token_tags(context.dialect()) && !in_fence_) break;
    if (c != '<' && !(c == ',' && in_list_)) continue;
    Lookahead ahead(output, read_);
    const Tag::Kind kind = read_tag(ahead, context.dialect()).kind;
    const auto take = [&](std::string_view text) { return ahead.skip_blanks(), ahead.take(text); };
    const bool next_in_list = c == ',' && take(",") && take("{") && (take("\"name\"") || take("\"arguments\""));
    if (ahead.starved()) return false;
    if (kind == Tag::kBlockOpen) break;
    if (kind == Tag::kCallOpen || kind == Tag::kCallClose || kind == Tag::kBlockClose || next_in_list) {
      sure_of_block_ &= !next_in_list;  // it may be an object in the broken call's arguments
      end_ = read_;
      state_ = State::kBetweenCalls;
      return true;
    }
  }
  if (read_ == output.text.size() && output.state == Output::kGrowing) return false;
  end_ = read_;
  state_ = State::kOver;
  return true;
}

void CallParser::release_calls(Answer& answer) {
  std::ranges::move(held_, std::back_inserter(answer));
  held_.clear();
  proof_ = Proof::kNone;
}

void CallParser::end_run(bool ends_turn, Answer& answer) {
  // An opener after the last call is a closer that lacks its slash.
  if (ends_turn && has_calls_ && block_is_empty_) unclosed_.reset();
  if (ends_turn && !unclosed_ && proof_ != Proof::kBlockCloser) release_calls(answer);
  state_ = State::kOver;
}

}  // namespace tandem::call_parsing
