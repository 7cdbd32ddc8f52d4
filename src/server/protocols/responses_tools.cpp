#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "server/protocols/responses.h"

namespace tandem::server::responses {
namespace {

// The types of the tools that OpenAI's own servers run start so.
constexpr auto kHostedTools = std::to_array<std::string_view>(
    {"web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"});

bool is_hosted(const Field& tool) {
  const std::string_view type = tool["type"].text();
  return tool["execution"].text() != "client" &&
         std::ranges::any_of(kHostedTools, [&](std::string_view known) { return type.starts_with(known); });
}

void add_tool(const Field& tool, const std::string& space, std::string_view preface, bool is_deferred,
              Toolbox& toolbox) {
  using Kind = Toolbox::Kind;
  const std::string_view type = tool["type"].text("function");
  if (type == "function" || type == "custom") {
    toolbox.add({space, std::string(tool["name"].text()), type == "custom" ? Kind::kCustom : Kind::kFunction}, tool,
                preface, is_deferred);
  } else if (is_hosted(tool)) {
    toolbox.leave_out(type);
  } else if (type == "tool_search") {
    toolbox.add({.name = "tool_search", .kind = Kind::kToolSearch}, tool);
  } else {
    tool["type"].refuse(
        fmt::format("is '{:.40}', which is not supported here. Declare it as a function or a custom tool", type));
  }
}

void add_tool_list(const Field& tools, bool are_deferred, Toolbox& toolbox) {
  for (const Field& tool : tools.items()) {
    if (tool["type"].text() != "namespace") {
      add_tool(tool, {}, {}, are_deferred, toolbox);
      continue;
    }
    const std::string space(tool["name"].text());
    if (space.empty()) tool["name"].refuse("is required");
    // The first tool carries what the namespace says of them all.
    std::string preface;
    if (!tool["description"].is_unset()) preface = fmt::format("[{}: {}] ", space, tool["description"].text());
    for (const Field& member : tool["tools"].items())
      add_tool(member, space, std::exchange(preface, {}), are_deferred, toolbox);
  }
}

Json chat_reference(const Field& tool, const Toolbox& toolbox) {
  const std::string_view type = tool["type"].text("function");
  if (type != "function" && type != "custom" && type != "tool_search")
    tool["type"].refuse(fmt::format("is '{:.40}', a tool that this server does not show to the model", type));
  const std::string name = toolbox.shown_name(tool["namespace"].text(), tool["name"].text(type));
  return {{"type", "function"}, {"function", {{"name", name}}}};
}

}  // namespace

Toolbox read_tools(const Field& body, const Field& items) {
  Toolbox toolbox;
  add_tool_list(body["tools"], /*are_deferred=*/false, toolbox);
  for (const Field& item : items.items()) {
    const std::string_view type = item["type"].text();
    const bool were_found = type == "tool_search_output";
    if (type == "additional_tools" || were_found) add_tool_list(item["tools"], were_found, toolbox);
  }
  return toolbox;
}

Json read_tool_choice(const Field& choice, const Toolbox& toolbox) {
  if (!choice || choice.is_text()) return choice.json();
  if (choice["type"].text() != "allowed_tools") return chat_reference(choice, toolbox);
  Json allowed = Json::array();
  std::set<std::string_view> spaces;
  for (const Field& tool : choice["tools"].items()) {
    if (tool["type"].text() == "namespace") {
      spaces.insert(tool["name"].text());
    } else if (!is_hosted(tool)) {
      allowed.push_back(chat_reference(tool, toolbox));
    }
  }
  for (const std::string& name : toolbox.shown_names_in(spaces)) allowed.push_back({{"function", {{"name", name}}}});
  return {{"type", "allowed_tools"}, {"mode", choice["mode"].json()}, {"tools", std::move(allowed)}};
}

}  // namespace tandem::server::responses
