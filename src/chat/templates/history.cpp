#include "chat/templates/history.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <string>
#include <string_view>

#include "chat/templates/deepseek_texts.h"
#include "chat/templates/python_json.h"
#include "chat/templates/quote_mark.h"

namespace tandem {
namespace {

using Json = Conversation::Json;

// A model with no markup of its own gets the most widely known one.
const CallMarkup& markup_for_calls(const Markup& markup) {
  if (markup.calls != nullptr) return *markup.calls;
  return *std::ranges::find(call_markups(), CallDialect::kHermes, &CallMarkup::dialect);
}

// Kimi has seen no ids but its own, counted through the conversation.
void number_calls(Json& messages) {
  std::map<std::string, std::string> renamed;
  int count = 0;
  for (Json& message : messages) {
    if (const auto call = renamed.find(text_member(message, "tool_call_id")); call != renamed.end())
      message["tool_call_id"] = call->second;
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      std::string& id = renamed[text_member(call, "id")];
      call["id"] = id = fmt::format("functions.{}:{}", text_member(call["function"], "name"), count++);
    }
  }
}

void move_calls_into_text(const CallMarkup& markup, int first_number, Json& message) {
  for (Json& call : message["tool_calls"]) wrap_broken_arguments(call);
  const std::string calls = write_calls(markup, message["tool_calls"], first_number);
  message.erase("tool_calls");
  std::string& content = content_of(message);
  if (!content.empty()) content += markup.lead;
  // Templates drop what precedes </think> in a message. A quote mark hides one that an argument holds.
  size_t copied = 0;
  for (size_t at = 0; (at = calls.find(kReasoningClose, at)) != std::string::npos; copied = ++at) {
    content.append(calls, copied, at + 1 - copied).push_back(kQuoteMark);
  }
  content.append(calls, copied);
}

// As DeepSeek-V3.1's model card does.
std::string deepseek_call_instructions(const CallMarkup& markup) {
  return fmt::format("{}{}{}tool_call_name{}tool_call_arguments{}{{additional_tool_calls}}{}{}",
                     deepseek::kV31BeforeExample, markup.block_open, markup.call_open, markup.name_close,
                     markup.call_close, markup.block_close, deepseek::kV31AfterExample);
}

std::string call_instructions(const CallMarkup& markup) {
  if (markup.dialect == CallDialect::kDeepseekV3) return deepseek_call_instructions(markup);
  const Json example = Json::parse(R"([{"function": {"name": "tool_name", "arguments": {"parameter": "value"}}}])");
  return "\nTo call a tool, write:\n" + write_calls(markup, example);
}

}  // namespace

void complete_history(const FormatTraits& traits, const Markup& markup, Json& messages) {
  if (markup.calls != nullptr && markup.calls->numbers_calls) number_calls(messages);
  int earlier_calls = 0;
  bool after_calls = false;
  for (Json& message : messages) {
    if (has_role(message, "tool") && !(after_calls ? traits.shows_results : traits.shows_results_without_calls)) {
      report_result_as_user(message);
    }
    if (!has_role(message, "assistant")) continue;
    const int calls = static_cast<int>(member(message, "tool_calls").size());
    const bool shown = traits.shows_calls && (calls == 1 || traits.shows_parallel_calls) &&
                       (content_of(message).empty() || traits.shows_text_beside_calls);
    if (calls > 0 && !shown) move_calls_into_text(markup_for_calls(markup), earlier_calls, message);
    earlier_calls += calls;
    after_calls = calls > 0 && shown;
  }
}

void declare_tools(const FormatTraits& traits, const Markup& markup, Conversation& conversation) {
  if (conversation.tools.is_null() || (traits.reads_tools && !markup.format_omits_tools)) return;
  std::string text(deepseek::kV31BeforeTools);
  for (const Json& tool : conversation.tools) {
    const Json& function = member(tool, "function");
    text += fmt::format("\n### {}\nDescription: {}\n\nParameters: {}\n", text_member(function, "name"),
                        text_member(function, "description"), python_json(member(function, "parameters")));
  }
  text += call_instructions(markup_for_calls(markup));
  Json& messages = conversation.messages;
  if (!has_role(messages.front(), "system")) messages.insert(messages.begin(), make_message("system", ""));
  content_of(messages.front()) += text;
}

void report_result_as_user(Json& message) { message = make_message("user", "Tool result:\n" + content_of(message)); }

}  // namespace tandem
