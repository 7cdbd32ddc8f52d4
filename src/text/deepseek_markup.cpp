#include "text/deepseek_markup.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "text/deepseek_texts.h"
#include "text/python_text.h"

namespace tandem::deepseek {
namespace {

std::string invocation(const Json& call) {
  const Json& function = member(call, "function");
  const Json arguments = parse_arguments(call).value_or(Json::object({{"arguments", member(function, "arguments")}}));
  std::string text = fmt::format("<｜DSML｜invoke name=\"{}\">\n", text_member(function, "name"));
  for (const auto& [name, value] : arguments.items()) {
    text += fmt::format("<｜DSML｜parameter name=\"{}\" string=\"{}\">{}</｜DSML｜parameter>\n", name,
                        value.is_string(), value.is_string() ? value.get<std::string>() : to_json(value));
  }
  if (arguments.empty()) text += "\n";
  return text + "</｜DSML｜invoke>\n";
}

}  // namespace

std::string to_json(const Json& value) {
  if (value.is_number_float()) return python_float(value.get<double>());
  if (!value.is_structured()) return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  std::string members;
  for (const auto& [key, inner] : value.items()) {
    if (!members.empty()) members += ", ";
    if (value.is_object()) members += to_json(Json(key)) + ": ";
    members += to_json(inner);
  }
  return value.is_object() ? "{" + members + "}" : "[" + members + "]";
}

Json annotated_messages(Conversation& conversation) {
  Json messages = std::move(conversation.messages);
  if (conversation.continue_final_message) messages.back()["wo_eos"] = true;
  if (conversation.tools.is_null() && conversation.response_schema.is_null()) return messages;
  if (messages.front()["role"] != "system") messages.insert(messages.begin(), Json::object({{"role", "system"}}));
  if (!conversation.tools.is_null()) messages.front()["tools"] = conversation.tools;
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
    for (const Json& tool : tools) text += to_json(member(tool, "function")) + "\n";
    text += dialect.after_tools;
  }
  if (const Json& schema = member(message, "response_format"); !schema.empty()) {
    text.append(kBeforeResponseSchema).append(to_json(schema));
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
