#include "chat/templates/deepseek_markup.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <utility>

#include "chat/templates/deepseek_texts.h"
#include "chat/templates/python_json.h"

namespace tandem::deepseek {
namespace {

std::string invocation(Json call) {
  wrap_broken_arguments(call);
  const Json& function = member(call, "function");
  const Json& arguments = member(function, "arguments");
  std::string text = fmt::format("<｜DSML｜invoke name=\"{}\">\n", text_member(function, "name"));
  for (const auto& [name, value] : arguments.items()) {
    text += fmt::format("<｜DSML｜parameter name=\"{}\" string=\"{}\">{}</｜DSML｜parameter>\n", name,
                        value.is_string(), value.is_string() ? value.get<std::string>() : python_json(value));
  }
  if (arguments.empty()) text += "\n";
  return text + "</｜DSML｜invoke>\n";
}

}  // namespace

const FormatTraits& Format::traits(bool /*with_tools*/) const {
  static const FormatTraits kTraits{
      .fixed_text = fmt::format("{}{}{}{}{}<｜action｜><｜query｜><｜authority｜><｜domain｜><｜title｜><｜read_url｜>"
                                "<tool_result></tool_result><function_results></function_results><result></result>",
                                kBos, kEos, kUser, kAssistant, kLatestReminder)};
  return kTraits;
}

Json annotated_messages(Conversation& conversation) {
  Json messages = std::move(conversation.messages);
  if (conversation.continue_final_message) messages.back()["wo_eos"] = true;
  if (conversation.tools.is_null() && conversation.response_schema.is_null()) return messages;
  if (messages.front()["role"] != "system") messages.insert(messages.begin(), make_message("system", ""));
  if (!conversation.tools.is_null()) messages.front()["tools"] = std::move(conversation.tools);
  if (!conversation.response_schema.is_null()) messages.front()["response_format"] = conversation.response_schema;
  return messages;
}

bool wants_thinking(const Json& options) {
  return flag_member(options, "thinking", flag_member(options, "enable_thinking", false));
}

std::string declarations(const Dialect& dialect, const Json& message) {
  std::string text;
  const Json& tools = member(message, "tools");
  check_tools(tools);
  if (!tools.empty()) {
    text += dialect.before_tools;
    for (const Json& tool : tools) text += python_json(member(tool, "function")) + "\n";
    text += dialect.after_tools;
  }
  if (const Json& schema = member(message, "response_format"); !schema.empty()) {
    text.append(kBeforeResponseSchema).append(python_json(schema));
  }
  return text;
}

std::string invocations(const Dialect& dialect, const Json& calls) {
  if (calls.empty()) return {};
  std::string text;
  for (const Json& call : calls) text += invocation(call);
  return fmt::format("\n\n<｜DSML｜{0}>\n{1}</｜DSML｜{0}>", dialect.call_block, text);
}

void sort_results(const Json& calls, std::vector<const Json*>& results) {
  std::map<std::string, size_t> order;
  for (size_t i = 0; i < calls.size(); ++i) {
    if (const std::string id = text_member(calls[i], "id"); !id.empty()) order[id] = i;
  }
  std::ranges::stable_sort(results, {}, [&](const Json* result) {
    const auto call = order.find(text_member(*result, "tool_call_id"));
    return call == order.end() ? 0 : call->second;
  });
}

}  // namespace tandem::deepseek
