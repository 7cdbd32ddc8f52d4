#include "text/call_parser.h"

#include <algorithm>

namespace tandem {
namespace {

// Both bound how much is read again when a piece ends inside a marker or a name.
constexpr size_t kMaxSpaces = 256;
constexpr size_t kMaxWordBytes = 256;

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

std::string_view without_number(std::string_view name) {
  constexpr std::string_view kPrefix = "functions.";
  if (name.starts_with(kPrefix)) name.remove_prefix(kPrefix.size());
  return name.substr(0, name.rfind(':'));
}

}  // namespace

CallParser::Outcome CallParser::push(std::string_view text, Answer& answer) {
  text_ += text;
  Step step = Step::kDone;
  while (step == Step::kDone) step = advance(answer);
  if (step == Step::kWait) return Outcome::kMore;
  if (step == Step::kClose) return Outcome::kClosed;
  if (state_ > State::kName) answer.back().state = AnswerPart::kBroken;
  if (!completed_a_call_) read_ = std::max(read_, markup_->trigger().size());
  return Outcome::kBroken;
}

CallParser::Outcome CallParser::finish(Answer& answer) {
  // Only the block's end is missing.
  if (state_ == State::kCall && completed_a_call_ && std::ranges::all_of(text_, is_space)) return Outcome::kClosed;
  if (state_ > State::kName) answer.back().state = AnswerPart::kBroken;
  read_ = text_.size();
  return Outcome::kBroken;
}

CallParser::Step CallParser::advance(Answer& answer) {
  switch (state_) {
    case State::kBlock:
      return expect(markup_->block_open, State::kCall);
    case State::kCall:
      return read_call();
    case State::kName:
      return read_name(answer);
    case State::kArgument:
      return read_argument(answer.back());
    case State::kKey:
      return read_key(answer.back());
    case State::kValue:
      return read_value(answer.back());
    case State::kJson:
      return read_json(answer.back());
    case State::kCallClose:
      return close_call(answer.back());
  }
  return Step::kFail;
}

CallParser::Step CallParser::match(std::string_view marker, size_t& position) const {
  size_t next = position;
  for (const char wanted : marker) {
    if (is_space(wanted)) continue;
    const size_t limit = std::min(text_.size(), next + kMaxSpaces);
    while (next < limit && is_space(text_[next])) ++next;
    if (next == text_.size()) return Step::kWait;
    if (text_[next++] != wanted) return Step::kFail;
  }
  position = next;
  return Step::kDone;
}

CallParser::Step CallParser::expect(std::string_view marker, State next) {
  const Step step = match(marker, read_);
  if (step == Step::kDone) state_ = next;
  return step;
}

CallParser::Step CallParser::read_word(size_t& position, std::string& word) const {
  const std::string_view ahead = std::string_view(text_).substr(position, kMaxWordBytes);
  const size_t first = ahead.find_first_not_of(" \n");
  const size_t end = ahead.find_first_of("\"<>\n", first);
  if (end == std::string_view::npos) return ahead.size() < kMaxWordBytes ? Step::kWait : Step::kFail;
  word = ahead.substr(first, end - first);
  word.erase(word.find_last_not_of(' ') + 1);
  position += end;
  return word.empty() ? Step::kFail : Step::kDone;
}

CallParser::Step CallParser::read_call() {
  const Step call = expect(markup_->call_open, State::kName);
  if (call == Step::kDone || markup_->block_close.empty()) return call;
  const Step end = match(markup_->block_close, read_);
  if (end == Step::kDone) return Step::kClose;
  return call == Step::kWait ? call : end;
}

CallParser::Step CallParser::read_name(Answer& answer) {
  size_t position = read_;
  std::string name;
  Step step = read_word(position, name);
  if (step == Step::kDone) step = match(markup_->name_close, position);
  if (step != Step::kDone) return step;
  if (markup_->numbers_calls) name = without_number(name);
  // Prose that merely mentions a marker goes on with words.
  if (name.empty() || name.find(' ') != std::string::npos) return Step::kFail;
  read_ = position;
  const bool tagged = !markup_->key_open.empty();
  answer.push_back({AnswerPart::kCall, tagged ? "{" : "", std::move(name)});
  state_ = tagged ? State::kArgument : State::kJson;
  return Step::kDone;
}

CallParser::Step CallParser::read_argument(AnswerPart& call) {
  const Step key = expect(markup_->key_open, State::kKey);
  if (key == Step::kDone) return key;
  const Step end = close_call(call);
  return end == Step::kFail ? key : end;
}

CallParser::Step CallParser::read_key(AnswerPart& call) {
  size_t position = read_;
  std::string key;
  if (const Step step = read_word(position, key); step != Step::kDone) return step;
  const bool declares_types = !markup_->json_key_close.empty();
  const Step plain = match(markup_->key_close, position);
  const Step step = plain == Step::kFail && declares_types ? match(markup_->json_key_close, position) : plain;
  if (step != Step::kDone) return step;
  if (markup_->key_close.ends_with('\n')) {
    if (position == text_.size()) return Step::kWait;
    if (text_[position] == '\n') ++position;
  }
  type_ = types_->of(call.name, key);
  if (declares_types) type_ = type_.declared_as(plain == Step::kDone);
  call.text.append(call.text.size() > 1 ? ", \"" : "\"").append(escape_json(key)).append("\": ");
  value_start_ = read_ = position;
  streaming_string_ = false;
  state_ = State::kValue;
  return Step::kDone;
}

// A value may hold its own closing tag, so that counts only before what can follow it.
CallParser::Step CallParser::value_ends_at(size_t position, size_t& after) const {
  std::string_view close = markup_->value_close;
  if (close.front() == '\n' && text_[position] != '\n') close.remove_prefix(1);
  const std::string_view ahead = std::string_view(text_).substr(position, close.size());
  if (!close.starts_with(ahead)) return Step::kFail;
  if (ahead.size() < close.size()) return Step::kWait;
  after = position + close.size();
  size_t unused = after;
  const Step key = match(markup_->key_open, unused);
  if (key == Step::kDone) return key;
  const Step end = match(markup_->call_close, unused);
  return end == Step::kFail ? key : end;
}

CallParser::Step CallParser::read_value(AnswerPart& call) {
  size_t after = 0;
  Step end = Step::kFail;
  for (; read_ < text_.size(); ++read_) {
    end = value_ends_at(read_, after);
    if (end != Step::kFail) break;
  }
  const std::string_view value = std::string_view(text_).substr(value_start_, read_ - value_start_);
  if (!streaming_string_ && type_.is_surely_text(value)) {
    streaming_string_ = true;
    call.text += '"';
  }
  if (streaming_string_) {
    call.text += escape_json(value);
    value_start_ = read_;
  }
  if (end != Step::kDone) return Step::kWait;
  call.text += streaming_string_ ? "\"" : type_.to_json(value);
  read_ = after;
  state_ = State::kArgument;
  return Step::kDone;
}

// The object's last brace waits for the end of the call.
CallParser::Step CallParser::read_json(AnswerPart& call) {
  for (; read_ < text_.size(); ++read_) {
    const char c = text_[read_];
    if (depth_ == 0 && is_space(c)) continue;
    if (in_string_) {
      in_string_ = escaped_ || c != '"';
      escaped_ = !escaped_ && c == '\\';
    } else if (depth_ == 0 ? c != '{' : c == '<') {
      return Step::kFail;
    } else {
      in_string_ = c == '"';
      depth_ += c == '{' ? 1 : c == '}' ? -1 : 0;
    }
    if (depth_ == 0) {
      ++read_;
      state_ = State::kCallClose;
      return is_valid_json(call.text + '}') ? Step::kDone : Step::kFail;
    }
    call.text += c;
  }
  return Step::kWait;
}

CallParser::Step CallParser::close_call(AnswerPart& call) {
  if (const Step step = expect(markup_->call_close, State::kCall); step != Step::kDone) return step;
  call.text += '}';
  call.state = AnswerPart::kComplete;
  completed_a_call_ = true;
  text_.erase(0, read_);
  read_ = 0;
  return markup_->block_close.empty() ? Step::kClose : Step::kDone;
}

}  // namespace tandem
