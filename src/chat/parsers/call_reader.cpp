#include "chat/parsers/call_reader.h"

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>

namespace tandem::call_parsing {
namespace {

constexpr size_t kMaxLooseMembers = 64;
// A value's type shows in its first bytes, or else is settled at its end.
constexpr size_t kBytesThatShowType = 256;

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool is_name_member(std::string_view key) { return is_one_of(key, {"name", "function", "tool", "tool_name"}); }
bool is_bookkeeping_member(std::string_view key) { return is_one_of(key, {"id", "type", "index", "name"}); }

std::string_view without_last_newline(std::string_view text) {
  return text.substr(0, text.size() - (text.ends_with('\n') ? 1 : 0));
}

// The last character before `position` that is not white space.
size_t last_before(std::string_view text, size_t position) { return text.find_last_not_of(" \t\r\n", position - 1); }

}  // namespace

CallReader::CallReader(size_t position, const Tag* opener, Setting setting, const Context& context)
    : read_(position),
      setting_(setting),
      state_(State::kMember),
      is_envelope_(opener == nullptr),
      open_braces_(is_envelope_ ? 1 : 0) {
  if (opener == nullptr) return;
  const bool named = call_.set_name(opener->name, context, setting.in_block && !opener->loose);
  state_ = !named ? State::kBroken : opener->self_closing ? State::kComplete : State::kBody;
}

CallReader::Status CallReader::read(const Output& output, Context& context, Answer& answer) {
  while (state_ != State::kComplete && state_ != State::kBroken) {
    const bool goes_on = state_ == State::kBody     ? read_body(output, context)
                         : state_ == State::kValue  ? read_value(output, context)
                         : state_ == State::kMember ? read_member(output)
                         : state_ == State::kJson   ? read_json(output, context)
                                                    : read_after_json(output, context);
    if (goes_on) continue;
    call_.show(answer);
    return Status::kMore;
  }
  if (state_ == State::kBroken) {
    call_.abandon(answer);
    return Status::kBroken;
  }
  add_loose_members();
  return call_.complete(answer) ? Status::kComplete : Status::kBroken;
}

void CallReader::skip_filler(const Output& output, std::string_view punctuation) {
  const auto is_filler = [&](char c) { return is_blank(c) || punctuation.find(c) != std::string_view::npos; };
  while (read_ < output.text.size() && is_filler(output.text[read_])) ++read_;
}

bool CallReader::read_body(const Output& output, const Context& context) {
  skip_filler(output, ",;>");
  Lookahead ahead(output, read_);
  const bool fenced = !has_arguments_ && read_json_fence(ahead);
  const bool is_json = !has_arguments_ && (ahead.peek() == '{' || ahead.peek() == '"');
  const Tag tag = read_tag_or_key(ahead, context.dialect());
  // Qwen3-Coder puts each value on lines of its own.
  const bool trims = context.markup->key_close.ends_with('\n') || context.markup->key_open.empty();
  if (tag.kind == Tag::kKey && trims) ahead.take("\n");
  const bool ends_unclosed = tag.opens() || (tag.kind == Tag::kNone && ahead.at_end_of_turn());
  if (ahead.starved()) return false;

  if (!tag.opens() && tag.kind != Tag::kBlockClose) read_ = ahead.position();
  if (is_json) {
    fenced_ = fenced;
    start_json(std::nullopt);
  } else if (tag.kind == Tag::kKey && !tag.name.empty()) {
    trims_newlines_ = trims;
    start_value(tag, context);
  } else if (tag.closes()) {
    state_ = State::kComplete;
  } else if (tag.kind != Tag::kSeparator && tag.kind != Tag::kValueClose) {
    const bool needs_none = setting_.in_block && call_.tool() != nullptr && call_.tool()->arguments.empty();
    state_ = ends_unclosed && (has_arguments_ || needs_none) ? State::kComplete : State::kBroken;
  }
  return true;
}

void CallReader::start_value(const Tag& key, const Context& context) {
  type_ = context.tools->of(call_.name(), key.name);
  if (key.is_string) type_ = type_.declared_as(*key.is_string);
  call_.add_key(key.name);
  has_arguments_ = true;
  if (key.self_closing) {
    call_.arguments() += "\"\"";
    return;
  }
  value_.emplace(read_, key, setting_.may_be_quoted);
  value_start_ = read_;
  streams_string_ = false;
  state_ = State::kValue;
}

bool CallReader::read_value(const Output& output, Context& context) {
  const ValueReader::Status status = value_->read(output, context, call_);
  const bool ended = status == ValueReader::Status::kEnded;
  std::string_view value = output.text.substr(value_start_, value_->settled() - value_start_);
  // Without a closer, the last newline is the one that comes between tags.
  const bool has_closer = ended && value_->end().kind < ValueReader::End::kNextKey;
  if (trims_newlines_ || !has_closer) value = without_last_newline(value);

  std::string& arguments = call_.arguments();
  if (!streams_string_ && type_.is_surely_text(value.substr(0, kBytesThatShowType))) {
    streams_string_ = true;
    arguments += '"';
  }
  if (streams_string_) {
    arguments += escape_json(value);
    value_start_ += value.size();
  }
  if (status == ValueReader::Status::kMore) return false;

  read_ = ended ? value_->end().next : output.text.size();
  // A quoted call that is left unfinished must not take the text up to a real one as its value.
  if (!ended || (setting_.may_be_quoted && value_->end().kind == ValueReader::End::kNextCall)) {
    state_ = State::kBroken;
    return true;
  }
  arguments += streams_string_ ? "\"" : type_.to_json(value);
  state_ = State::kBody;
  return true;
}

bool CallReader::read_member(const Output& output) {
  skip_filler(output, ",");
  Lookahead ahead(output, read_);
  const bool closes = ahead.take("}");
  const bool lacks_brace = !closes && (ahead.peek() == '<' || ahead.peek() == ']' || ahead.peek() == '`');
  std::string key;
  bool has_value = false;
  if (!closes && !lacks_brace) {
    const bool quoted = ahead.take("\"") || ahead.take("'");
    key = ahead.take_until(quoted ? "\"'\n" : "\"': \n");
    if (!ahead.take("\"")) ahead.take("'");
    ahead.skip_blanks();
    has_value = ahead.take(":");
  }
  if (has_value) ahead.skip_blanks();
  const bool nests = has_value && key == "function" && !call_.has_name() && ahead.take("{");  // as in OpenAI's API
  if (ahead.starved()) return false;

  if (closes || has_value) read_ = ahead.position();
  const bool is_arguments =
      key == "arguments" || (is_one_of(key, {"parameters", "params", "args", "input"}) && !call_.declares(key));
  // Outside a block, any other key shows that this JSON is no call.
  const bool may_be_member = setting_.in_block || is_name_member(key) || is_bookkeeping_member(key);
  if (closes || lacks_brace) {
    lacks_brace_ |= lacks_brace;
    if (lacks_brace || --open_braces_ == 0) state_ = State::kAfterJson;
  } else if (nests) {
    ++open_braces_;
  } else if (has_value && is_arguments && !has_arguments_) {
    start_json(std::nullopt);
  } else if (has_value && may_be_member && loose_members_.size() < kMaxLooseMembers) {
    start_json(std::move(key));
  } else {
    state_ = State::kBroken;
  }
  return true;
}

void CallReader::start_json(std::optional<std::string> member) {
  has_arguments_ |= !member;
  member_ = std::move(member);
  json_ = {};
  state_ = State::kJson;
}

bool CallReader::read_json(const Output& output, const Context& context) {
  std::string& json = member_ ? member_value_ : call_.arguments();
  const std::string_view text = output.text;
  auto status = LenientJson::Status::kMore;
  while (read_ < text.size() && status == LenientJson::Status::kMore) {
    const char c = text[read_];
    const bool in_string = json_.in_string();
    if (!in_string && (c == '<' || c == '`') && json_.add_last_brace(json)) {
      lacks_brace_ = true;
      status = LenientJson::Status::kEndedBefore;
      break;
    }
    status = json_.push(c, json);
    if (!in_string && json_.in_string()) string_start_ = read_;
    if (status == LenientJson::Status::kMore || status == LenientJson::Status::kEnded) ++read_;
  }
  if (status == LenientJson::Status::kMore && output.state == Output::kGrowing) return false;
  if (status == LenientJson::Status::kEnded || status == LenientJson::Status::kEndedBefore) {
    end_json(context);
    return true;
  }
  // A string that lacks its closing quote runs on to the first quote of the next call, which is then read again.
  if (status == LenientJson::Status::kInvalid && string_start_ > 0 && text[read_ - 1] == '"' &&
      text[last_before(text, read_ - 1)] == '{')
    read_ = string_start_;
  state_ = State::kBroken;
  return true;
}

void CallReader::end_json(const Context& context) {
  bool valid = true;
  if (!member_) {
    valid = call_.reopen_json();
  } else if (std::string value = std::exchange(member_value_, {}); !is_valid_json(value)) {
    valid = false;
  } else if (!call_.has_name() && is_name_member(*member_) && value.starts_with('"')) {
    valid = call_.set_name(nlohmann::json::parse(value).get<std::string>(), context, setting_.in_block);
  } else {
    loose_members_.emplace_back(*member_, std::move(value));
  }
  state_ = !valid ? State::kBroken : is_envelope_ ? State::kMember : State::kAfterJson;
}

bool CallReader::read_after_json(const Output& output, const Context& context) {
  skip_filler(output, ",;}");
  Lookahead ahead(output, read_);
  if (fenced_ && ahead.take("```")) {
    fenced_ = false;
    read_ = ahead.position();
    return true;
  }
  const bool in_list_or_fence = is_envelope_ && (ahead.peek() == ']' || ahead.peek() == '{' || ahead.peek() == '`');
  const Tag tag = read_tag(ahead, context.dialect());
  const bool at_end = tag.kind == Tag::kNone && ahead.at_end();
  if (ahead.starved()) return false;

  const bool closed = tag.closes() || tag.kind == Tag::kValueClose || in_list_or_fence;
  const bool before_paragraph = is_envelope_ && setting_.starts_line && !at_end && output.text[read_ - 1] == '\n';
  const bool ends_unclosed = tag.opens() || (at_end && output.state == Output::kEndsTurn) || before_paragraph;
  state_ = closed || (ends_unclosed && !lacks_brace_) ? State::kComplete : State::kBroken;
  if (!tag.opens() && tag.kind != Tag::kBlockClose) read_ = ahead.position();
  return true;
}

// Models write arguments beside the name, or close the arguments' brace too early.
void CallReader::add_loose_members() {
  for (const auto& [key, value] : loose_members_) {
    const bool declared = call_.declares(key);
    if (is_bookkeeping_member(key) && (has_arguments_ || !declared || value == "\"function\"")) continue;
    if (has_arguments_ && (!declared || call_.arguments().find('"' + key + '"') != std::string::npos)) continue;
    call_.add_key(key);
    call_.arguments() += value;
  }
}

}  // namespace tandem::call_parsing
