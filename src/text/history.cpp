#include "text/history.h"

#include <fmt/core.h>

#include <map>

#include "text/deepseek_markup.h"
#include "text/deepseek_texts.h"

namespace tandem {
namespace {

using Json = Conversation::Json;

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

// As DeepSeek-V3.1's model card does.
void declare_tools(const CallMarkup& markup, const Json& tools, Json& messages) {
  std::string text(deepseek::kV31BeforeTools);
  for (const Json& tool : tools) {
    const Json& function = member(tool, "function");
    text += fmt::format("\n### {}\nDescription: {}\n\nParameters: {}\n", text_member(function, "name"),
                        text_member(function, "description"), deepseek::to_json(member(function, "parameters")));
  }
  text += fmt::format("{}{}{}tool_call_name{}tool_call_arguments{}{{additional_tool_calls}}{}{}",
                      deepseek::kV31BeforeExample, markup.block_open, markup.call_open, markup.name_close,
                      markup.call_close, markup.block_close, deepseek::kV31AfterExample);
  if (messages.front()["role"] != "system")
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", ""}});
  messages.front()["content"].get_ref<std::string&>() += text;
}

}  // namespace

void complete_history(const Markup& markup, Json& request) {
  if (markup.calls == nullptr) return;
  const bool declares =
      markup.format_omits_tools && markup.calls->key_open.empty() && !member(request, "tools").empty();
  if (!declares && !markup.calls->numbers_calls) return;
  Conversation conversation(request, "\n");
  if (markup.calls->numbers_calls) number_calls(conversation.messages);
  if (declares) declare_tools(*markup.calls, conversation.tools, conversation.messages);
  request["messages"] = std::move(conversation.messages);
}

}  // namespace tandem
