#include "chat/parsers/call_draft.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "chat/parsers/lenient_json.h"

namespace tandem::call_parsing {
namespace {

constexpr size_t kBytesBeforeStreaming = 48;
constexpr std::string_view kDraftBlanks = " \t\r\n";

std::string_view without_id_prefix(std::string_view name) {
  constexpr std::string_view kPrefix = "functions.";
  return name.substr(name.starts_with(kPrefix) ? kPrefix.size() : 0);
}

std::string_view without_number(std::string_view name, std::string_view separators) {
  const size_t last = name.find_last_not_of("0123456789");
  const bool numbered = last != std::string_view::npos && separators.find(name[last]) != std::string_view::npos;
  return numbered ? name.substr(0, last) : name;
}

// The object that a valid JSON value is, or that it holds as a string.
std::optional<std::string> object_in(std::string_view json) {
  const auto value = nlohmann::json::parse(json);
  if (value.is_null() || value == nlohmann::json::array() || value == "") return "{}";
  auto object = mend_json(value.is_string() ? value.get_ref<const std::string&>() : json);
  return object && object->starts_with('{') ? object : std::nullopt;
}

}  // namespace

std::string_view declared_name(std::string_view written, const ToolTypes& tools) {
  const std::string_view bare = without_id_prefix(written);
  for (const std::string_view name : {written, bare, without_number(bare, ":.")}) {
    if (tools.find(name) != nullptr) return name;
  }
  return written;
}

bool CallDraft::set_name(std::string_view written, const Context& context, bool may_be_undeclared) {
  std::string_view name = declared_name(written, *context.tools);
  tool_ = context.tools->find(name);
  if (tool_ == nullptr) {
    if (context.markup->numbers_calls) {
      name = without_number(written, ":");
      if (name == written) return false;
      name = without_id_prefix(name);
    }
    // Prose that only mentions a tag goes on with words or dots.
    const bool is_prose = name.find(' ') != std::string_view::npos || name.starts_with('.');
    if (!may_be_undeclared || is_prose) return false;
  }
  name_ = name;
  unwraps_ = tool_ != nullptr && !context.constrained;
  return has_name();
}

bool CallDraft::awaits(const std::string& key) const {
  return (tool_ == nullptr ? !key.empty() : declares(key)) && !keys_.contains(key);
}

void CallDraft::add_key(const std::string& key) {
  if (arguments_.empty()) arguments_ = "{";
  const bool first = arguments_.find_last_not_of(kDraftBlanks) == 0;
  arguments_.append(first ? "\"" : ", \"").append(escape_json(key)).append("\": ");
  keys_.insert(key);
}

bool CallDraft::reopen_json() {
  if (!arguments_.starts_with('{')) {
    const auto object = is_valid_json(arguments_) ? object_in(arguments_) : std::nullopt;
    if (!object) return false;
    arguments_ = *object;
  }
  arguments_.pop_back();
  return true;
}

// Models sometimes put all the arguments inside one that the tool does not have.
bool CallDraft::may_be_wrapped() const {
  const std::string_view start = std::string_view(arguments_).substr(0, kBytesBeforeStreaming);
  const size_t open = start.find('"');
  const size_t close = start.find('"', open + 1);
  if (!unwraps_ || close == std::string_view::npos) return false;
  const std::string key(start.substr(open + 1, close - open - 1));
  return (key == "arguments" || key == "input" || key == "parameters") && !declares(key);
}

void CallDraft::unwrap() {
  for (int layer = 0; layer < kMaxArgumentNesting && may_be_wrapped(); ++layer) {
    // All that follows the first key is one value only if that key is alone.
    const size_t start = arguments_.find(':') + 1;
    const std::string value = arguments_.substr(start, arguments_.size() - 1 - start);
    const auto inner = is_valid_json(value) ? object_in(value) : std::nullopt;
    if (!inner) return;
    const auto object = nlohmann::json::parse(*inner);
    bool fits = object.empty() || object.contains("arguments");
    for (const auto& item : object.items()) fits |= declares(item.key());
    if (!fits) return;
    arguments_ = *inner;
  }
}

void CallDraft::show(Answer& answer) {
  if (!shown_) {
    if (!has_name() || arguments_.size() < kBytesBeforeStreaming || arguments_[0] != '{' || may_be_wrapped()) return;
    answer.push_back({AnswerPart::kCall, "", name_});
    shown_ = true;
  }
  answer.back().text.append(arguments_, answer.back().text.size());
}

bool CallDraft::complete(Answer& answer) {
  if (arguments_.empty()) arguments_ = "{";
  if (!has_name() || !is_valid_json(arguments_ + '}')) {
    abandon(answer);
    return false;
  }
  arguments_ += '}';
  unwrap();
  if (!shown_) answer.emplace_back();
  answer.back() = {AnswerPart::kCall, std::move(arguments_), name_, AnswerPart::kComplete};
  return true;
}

void CallDraft::abandon(Answer& answer) {
  show(answer);
  if (shown_) answer.back().state = AnswerPart::kBroken;
}

}  // namespace tandem::call_parsing
