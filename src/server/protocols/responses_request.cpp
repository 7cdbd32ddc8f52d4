#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <set>

#include "server/protocols/chat.h"
#include "server/protocols/responses.h"

namespace tandem::server::responses {
namespace {

// A string or a list of parts, as a chat's parts. The chat format decides what becomes of a picture.
Json chat_parts(const Field& content) {
  Json parts = Json::array();
  for (const Field& part : content.items()) {
    const std::string_view type = part.is_text() ? "text" : part["type"].text();
    if (type.ends_with("text")) {
      parts.push_back(text_part(part.is_text() ? part.text() : part["text"].text()));
    } else if (type == "refusal") {
      parts.push_back(text_part(part["refusal"].text()));
    } else if (type == "input_image" || type == "image_url" || type == "computer_screenshot") {
      parts.push_back({{"type", "image_url"}});
    } else if (type == "input_file" || type == "input_audio") {
      parts.push_back({{"type", type == "input_file" ? "file" : type}});
    } else {
      part["type"].refuse(fmt::format("is '{:.40}', which is not supported", type));
    }
  }
  return parts;
}

std::string text_of(const Field& content) {
  std::string text;
  for (const Json& part : chat_parts(content)) {
    if (!part.contains("text")) content.refuse("may hold only text: this server takes no images, audio or files");
    text.append(text.empty() ? "" : "\n").append(part["text"].get_ref<const std::string&>());
  }
  return text;
}

// Text alone is joined here, as this protocol joins it with a newline whatever the chat format does.
Json chat_content(const Field& content) {
  Json parts = chat_parts(content);
  const bool is_text = std::all_of(parts.begin(), parts.end(), [](const Json& part) { return part.contains("text"); });
  return is_text ? Json(text_of(content)) : std::move(parts);
}

// The items of one assistant turn become one message, and the instructions at the start become another.
class MessageWriter {
 public:
  MessageWriter(const Field& items, Toolbox& toolbox) : toolbox_(toolbox) {
    for (const Field& item : items.items()) {
      if (item["type"].text().ends_with("_output")) answered_.insert(item["call_id"].text());
    }
  }

  void instruct(std::string_view role, const Field& content) {
    if (messages_.size() > 1 || (messages_.size() == 1 && !last_is("system"))) {
      messages_.push_back({{"role", role}, {"content", chat_content(content)}});
    } else {
      append(current("system")["content"], "\n\n", text_of(content));
    }
  }

  void add(const Field& item) {
    const std::string_view type = item["type"].text("message");
    const bool is_run_by_client = static_cast<bool>(item["call_id"]);
    if (type == "message") {
      add_message(item);
    } else if (type == "reasoning") {
      append(current("assistant")["reasoning_content"], "",
             text_of(item["content"].is_unset() ? item["summary"] : item["content"]));
    } else if (type == "function_call" || (type.ends_with("_call") && is_run_by_client)) {
      add_call(type, item);
    } else if (type == "function_call_output" || (type.ends_with("_output") && is_run_by_client)) {
      messages_.push_back(
          {{"role", "tool"}, {"tool_call_id", item["call_id"].text()}, {"content", result(type, item)}});
    } else if (type.ends_with("_call") || type.starts_with("mcp_")) {
      append(current("assistant")["content"], "\n", hosted_tool_record(item));
    } else if (type != "additional_tools" && type != "tool_search_output") {  // read_tools() has these
      item["type"].refuse(fmt::format("is '{:.40}', which is not supported", type));
    }
  }

  Json take() { return std::move(messages_); }

 private:
  void add_message(const Field& item) {
    const std::string_view role = item["role"].text();
    if (role == "system" || role == "developer") return instruct(role, item["content"]);
    if (role == "assistant") return append(current("assistant")["content"], "", text_of(item["content"]));
    if (role != "user") item["role"].refuse("must be user, assistant, system or developer");
    messages_.push_back({{"role", role}, {"content", chat_content(item["content"])}});
  }

  void add_call(std::string_view type, const Field& item) {
    // The markup of a call that was broken off is in the text after it.
    if (item["status"].text() == "incomplete" && !answered_.contains(item["call_id"].text())) return;
    // One of OpenAI's built-in tools, such as local_shell, is named only by its type.
    const std::string_view name = item["name"].text(type.substr(0, type.rfind("_call")));
    Json arguments = item[item["action"] ? "action" : item["operation"] ? "operation" : "arguments"].json();
    if (type == "custom_tool_call") arguments = custom_arguments(item["input"].text());
    current("assistant")["tool_calls"].push_back(history_call(
        item["call_id"].text(), toolbox_.shown_name(item["namespace"].text(), name), std::move(arguments)));
  }

  Json result(std::string_view type, const Field& item) {
    if (type == "tool_search_output") {
      std::vector<std::string> notes;
      const auto announce = [&](std::string_view space, const Field& tool) {
        notes.push_back(toolbox_.announce(toolbox_.shown_name(space, tool["name"].text())));
      };
      for (const Field& tool : item["tools"].items()) {
        if (tool["type"].text() != "namespace") announce("", tool);
        for (const Field& member : tool["tools"].items()) announce(tool["name"].text(), member);
      }
      return notes.empty() ? "No tools were found." : fmt::format("{}", fmt::join(notes, "\n"));
    }
    const Field output = item["output"];
    const bool is_content = !output || output.is_text() || output.size() == 0 || output.item(0).is_text() ||
                            (output.item(0).is_object() && output.item(0)["type"].is_text());
    return is_content ? chat_content(output) : Json(dump_json(output.json()));
  }

  static void append(Json& target, std::string_view separator, std::string_view text) {
    if (target.is_null()) {
      target = text;
    } else {
      target.get_ref<std::string&>().append(separator).append(text);
    }
  }

  bool last_is(const char* role) { return !messages_.empty() && messages_.back()["role"] == role; }
  Json& current(const char* role) {
    return last_is(role) ? messages_.back() : messages_.emplace_back(Json{{"role", role}});
  }

  Toolbox& toolbox_;
  std::set<std::string_view> answered_;  // call ids
  Json messages_ = Json::array();
};

bool is_reference(const Field& item) {
  return item["type"] ? item["type"].text() == "item_reference" : item["id"] && !item["role"];
}

}  // namespace

std::string gather_items(const Field& body, const ResponseStore& store) {
  std::string items = "[";
  if (const Field id = body["previous_response_id"]) {
    const auto previous = store.find(id.text());
    if (!previous) id.refuse("names no response that this server still has. Send the whole conversation as input");
    items.assign(previous->items, 0, previous->items.size() - 1);
  }
  if (!body["input"]) body["input"].refuse("is required");
  for (const Field& item : body["input"].items()) {
    if (items.size() > 1) items += ',';
    if (item.is_text()) {
      append_json({{"role", "user"}, {"content", item.text()}}, items);
    } else if (is_reference(item)) {
      const std::optional<std::string> stored = store.find_item(item["id"].text());
      if (!stored) item["id"].refuse("names no item that this server still has. Send the item itself");
      items += *stored;
    } else {
      append_json(item.json(), items);
    }
    if (items.size() > kMaxBodyBytes)
      body["input"].refuse(fmt::format("passes {} MiB, with the stored items that it uses", kMaxBodyBytes >> 20));
  }
  items += ']';
  return items;
}

Completion read_request(const Field& body, const Field& items, const ServedModel& model, Toolbox& toolbox) {
  for (const char* key : {"background", "conversation", "prompt"}) {
    if (!body[key].is_unset()) body[key].refuse("is not supported. Leave it out");
  }
  for (const Field& wanted : body["include"].items()) {
    if (wanted.text().ends_with("logprobs")) wanted.refuse("is not supported. Use /v1/chat/completions");
  }
  Json chat = common_chat_fields(body, model);
  if (const Field format = body["text"]["format"])
    chat["response_format"] = {{"type", format["type"].text()}, {"json_schema", format.json()}};
  chat["tool_choice"] = read_tool_choice(body["tool_choice"], toolbox);

  MessageWriter messages(items, toolbox);
  if (!body["instructions"].is_unset()) messages.instruct("system", body["instructions"]);
  for (const Field& item : items.items()) messages.add(item);
  const size_t announced = toolbox.declare_in(chat);
  chat["messages"] = messages.take();
  return read_conversation(chat, model, {.announced_tools = announced});
}

}  // namespace tandem::server::responses
