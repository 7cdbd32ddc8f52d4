#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "server/anthropic.h"

namespace tandem::server::anthropic {
namespace {

// Claude Code starts with such a block, which differs in every request and would defeat the prefix cache.
constexpr std::string_view kBillingBlock = "x-anthropic-billing-header";

[[noreturn]] void refuse_block(const Field& block) {
  block["type"].refuse(fmt::format(
      "is '{:.40}', which is not supported: this server takes no images, audio or documents", block["type"].text()));
}

// A string, or text blocks.
Json text_parts(const Field& content) {
  Json parts = Json::array();
  for (const Field& block : content.items()) {
    if (!block.is_text() && block["type"].text() != "text") refuse_block(block);
    const std::string_view text = block.is_text() ? block.text() : block["text"].text();
    if (!text.starts_with(kBillingBlock)) parts.push_back({{"type", "text"}, {"text", text}});
  }
  return parts;
}

// Each result becomes a message of its own, before the rest.
void add_turn(const Field& turn, Json& messages) {
  const std::string_view role = turn["role"].text();
  if (role != "user" && role != "assistant" && role != "system") turn["role"].refuse("must be user or assistant");
  if (!turn["content"]) turn["content"].refuse("is required");
  Json message{{"role", role}, {"content", Json::array()}};
  std::string reasoning;
  bool has_results = false;
  for (const Field& block : turn["content"].items()) {
    const std::string_view type = block.is_text() ? "text" : block["type"].text();
    if (type == "text") {
      message["content"].push_back({{"type", "text"}, {"text", block.is_text() ? block.text() : block["text"].text()}});
    } else if (type == "thinking") {
      reasoning += block["thinking"].text();
    } else if (type == "tool_use") {
      const Json function{{"name", block["name"].text()}, {"arguments", block["input"].json()}};
      message["tool_calls"].push_back({{"id", block["id"].text()}, {"type", "function"}, {"function", function}});
    } else if (type == "tool_result") {
      has_results = true;
      messages.push_back(
          {{"role", "tool"}, {"tool_call_id", block["tool_use_id"].text()}, {"content", text_parts(block["content"])}});
    } else if (type != "redacted_thinking") {
      refuse_block(block);
    }
  }
  if (!reasoning.empty()) message["reasoning_content"] = std::move(reasoning);
  if (!has_results || !message["content"].empty()) messages.push_back(std::move(message));
}

void add_tools(const Field& body, Json& chat) {
  for (const Field& tool : body["tools"].items()) {
    if (tool["type"].text("custom") != "custom") continue;  // one that Anthropic's own servers run or define
    Json function{{"name", tool["name"].text()},
                  {"description", tool["description"].text()},
                  {"parameters", tool["input_schema"].json()}};
    if (tool["strict"].flag(false)) function["strict"] = true;
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  const Field choice = body["tool_choice"];
  const std::string_view type = choice["type"].text("auto");
  if (type == "tool") {
    chat["tool_choice"] = {{"type", "function"}, {"function", {{"name", choice["name"].text()}}}};
  } else if (type == "auto" || type == "any" || type == "none") {
    chat["tool_choice"] = type == "any" ? "required" : type;
  } else {
    choice["type"].refuse("must be auto, any, tool or none");
  }
  chat["parallel_tool_calls"] = !choice["disable_parallel_tool_use"].flag(false);
}

}  // namespace

Json to_chat(const Field& body) {
  Json messages = Json::array();
  if (Json system = text_parts(body["system"]); !system.empty())
    messages.push_back({{"role", "system"}, {"content", std::move(system)}});
  if (!body["messages"].is_list() || body["messages"].size() == 0)
    body["messages"].refuse("must be a list of messages");
  for (const Field& turn : body["messages"].items()) add_turn(turn, messages);

  const bool thinks = body["thinking"]["type"].text("disabled") != "disabled";
  Json chat{
      {"continue_final_message", messages.back()["role"] == "assistant" && !messages.back().contains("tool_calls")},
      {"chat_template_kwargs", {{"thinking", thinks}}},
      {"reasoning_effort", body["output_config"]["effort"].json()},
      {"stop", body["stop_sequences"].json()}};
  chat["messages"] = std::move(messages);
  for (const char* key : {"model", "temperature", "top_p", "top_k", "seed"}) chat[key] = body[key].json();
  add_tools(body, chat);
  if (const Field format = body["output_format"] ? body["output_format"] : body["output_config"]["format"]) {
    chat["response_format"] = {{"type", format["type"].text()}, {"json_schema", {{"schema", format["schema"].json()}}}};
  }
  return chat;
}

}  // namespace tandem::server::anthropic
