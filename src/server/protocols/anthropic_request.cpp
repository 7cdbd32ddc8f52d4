#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "server/protocols/anthropic.h"
#include "server/protocols/chat.h"
#include "server/protocols/toolbox.h"

namespace tandem::server::anthropic {
namespace {

// Claude Code starts its system prompt with such a line, which differs in every request and would defeat the prefix
// cache.
constexpr std::string_view kBillingLine = "x-anthropic-billing-header";

// The types of the tools that Anthropic's own servers run start so, and end with a date.
constexpr auto kServerTools = std::to_array<std::string_view>(
    {"web_search", "web_fetch", "code_execution", "tool_search_tool", "mcp_toolset", "advisor"});

void add_block(const Field& block, Json& parts);

void add_blocks(const Field& content, Json& parts) {
  for (const Field& block : content.items()) add_block(block, parts);
}

void add_document(const Field& block, Json& parts) {
  const Field source = block["source"];
  if (source.is_object() && source["type"].text() != "text" && source["type"].text() != "content")
    return parts.push_back({{"type", "file"}});
  for (const Field& heading : {block["title"], block["context"], source.is_text() ? source : block["url"]}) {
    if (!heading.is_unset()) parts.push_back(text_part(heading.text()));
  }
  add_blocks(!source.is_object() ? block["content"] : source["data"] ? source["data"] : source["content"], parts);
}

// Anything that may stand in a user's message or a tool's result. The chat format decides what becomes of a picture.
void add_block(const Field& block, Json& parts) {
  const std::string_view type = block.is_text() ? "text" : block["type"].text();
  if (type == "text") {
    parts.push_back(text_part(block.is_text() ? block.text() : block["text"].text()));
  } else if (type == "image") {
    parts.push_back({{"type", "image_url"}});
  } else if (type == "container_upload") {
    parts.push_back({{"type", "file"}});
  } else if (type == "document" || type == "search_result") {
    add_document(block, parts);
  } else if (type == "compaction") {
    add_blocks(block["content"], parts);
  } else if (type.ends_with("_tool_use") || type.ends_with("_tool_result")) {
    parts.push_back(text_part(hosted_tool_record(block)));
  } else {
    block["type"].refuse(fmt::format("is '{:.40}', which is not supported", type));
  }
}

void add_block_or_reference(const Field& block, Toolbox& toolbox, Json& parts) {
  if (block.is_text() || block["type"].text() != "tool_reference") return add_block(block, parts);
  parts.push_back(text_part(toolbox.announce(std::string(block["tool_name"].text()))));
}

Json system_parts(const Field& system) {
  Json parts = Json::array();
  for (const Field& block : system.items()) {
    const std::string_view text = block.is_text() ? block.text() : block["text"].text();
    if (!text.starts_with(kBillingLine)) {
      add_block(block, parts);
    } else if (const size_t rest = text.find_first_not_of("\r\n", text.find('\n')); rest != std::string_view::npos) {
      parts.push_back(text_part(text.substr(rest)));
    }
  }
  return parts;
}

Json result_message(const Field& block, Toolbox& toolbox) {
  Json parts = Json::array();
  if (block["is_error"].flag(false)) parts.push_back(text_part("[The tool reported an error.]"));
  for (const Field& inner : block["content"].items()) add_block_or_reference(inner, toolbox, parts);
  return {{"role", "tool"}, {"tool_call_id", block["tool_use_id"].text()}, {"content", std::move(parts)}};
}

// Each result becomes a message of its own, before the rest.
void add_turn(const Field& turn, Toolbox& toolbox, Json& messages) {
  const std::string_view role = turn["role"].text();
  if (role != "user" && role != "assistant" && role != "system" && role != "developer")
    turn["role"].refuse("must be user, assistant or system");
  if (!turn["content"]) turn["content"].refuse("is required");
  Json parts = Json::array();
  Json calls = Json::array();
  std::string reasoning;
  bool has_results = false;
  for (const Field& block : turn["content"].items()) {
    const std::string_view type = block.is_text() ? "text" : block["type"].text();
    if (role != "assistant" && (type == "thinking" || type == "tool_use"))
      block["type"].refuse(fmt::format("is '{}', which only an assistant's message may hold", type));
    if (type == "thinking") {
      reasoning += block["thinking"].text();
    } else if (type == "tool_use") {
      calls.push_back(history_call(block["id"].text(), block["name"].text(), block["input"].json()));
    } else if (type == "tool_result") {
      has_results = true;
      messages.push_back(result_message(block, toolbox));
    } else if (type != "redacted_thinking") {
      add_block_or_reference(block, toolbox, parts);
    }
  }
  if (has_results && parts.empty() && calls.empty() && reasoning.empty()) return;
  Json& message = messages.emplace_back(Json{{"role", role}});
  if (!reasoning.empty()) message["reasoning_content"] = std::move(reasoning);
  if (!calls.empty()) message["tool_calls"] = std::move(calls);
  message["content"] = std::move(parts);
}

Toolbox read_tools(const Field& body) {
  Toolbox toolbox;
  for (const Field& tool : body["tools"].items()) {
    const std::string_view type = tool["type"].text("custom");
    if (type == "custom" || tool["input_schema"]) {
      toolbox.add({.name = std::string(tool["name"].text())}, tool);
    } else if (std::ranges::any_of(kServerTools, [&](std::string_view known) { return type.starts_with(known); })) {
      toolbox.leave_out(type);
    } else {
      tool["type"].refuse(fmt::format(
          "is '{:.40}', a tool whose definition only Anthropic's models know. Give it an input_schema", type));
    }
  }
  if (!body["mcp_servers"].is_unset()) toolbox.leave_out("mcp_servers");
  return toolbox;
}

void add_tool_choice(const Field& choice, Json& chat) {
  const std::string_view type = choice["type"].text("auto");
  if (type == "tool") {
    chat["tool_choice"] = {{"type", "function"}, {"function", {{"name", choice["name"].text()}}}};
  } else if (type == "auto" || type == "any" || type == "none") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    choice["type"].refuse("must be auto, any, tool or none");
  }
  if (choice["disable_parallel_tool_use"].flag(false)) chat["parallel_tool_calls"] = false;
}

}  // namespace

Completion read_request(const Field& body, const ServedModel& model) {
  Json chat = common_chat_fields(body, model);
  Toolbox toolbox = read_tools(body);
  Json messages = Json::array();
  if (Json system = system_parts(body["system"]); !system.empty())
    messages.push_back({{"role", "system"}, {"content", std::move(system)}});
  if (!body["messages"].is_list() || body["messages"].size() == 0)
    body["messages"].refuse("must be a list of messages");
  Field effort = body["output_config"]["effort"];
  for (const Field& turn : body["messages"].items()) {
    add_turn(turn, toolbox, messages);
    if (turn["output_config"]["effort"]) effort = turn["output_config"]["effort"];
  }

  chat["continue_final_message"] = messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls");
  if (effort) chat["reasoning_effort"] = effort.text();
  if (const Field stops = body["stop_sequences"]) chat["stop"] = stops.json();
  if (const Field format = body["output_format"] ? body["output_format"] : body["output_config"]["format"]) {
    chat["response_format"] = {{"type", format["type"].text()}, {"json_schema", {{"schema", format["schema"].json()}}}};
  }
  add_tool_choice(body["tool_choice"], chat);
  const size_t announced = toolbox.declare_in(chat);
  chat["messages"] = std::move(messages);
  return read_conversation(chat, model, {.thinks = false, .announced_tools = announced});
}

}  // namespace tandem::server::anthropic
