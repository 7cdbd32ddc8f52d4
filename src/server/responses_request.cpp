#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "server/responses.h"

namespace tandem::server::responses {
namespace {

// A string, or parts of text.
std::string text_of(const Field& content) {
  std::string text;
  for (const Field& part : content.items()) {
    if (!part.is_text() && !part["type"].text().ends_with("text")) {
      part["type"].refuse(fmt::format(
          "is '{:.40}', which is not supported: this server takes no images, audio or files", part["type"].text()));
    }
    text.append(text.empty() ? "" : "\n").append(part.is_text() ? part.text() : part["text"].text());
  }
  return text;
}

// The items of one assistant turn become one message, and the instructions at the start become another.
class MessageWriter {
 public:
  void instruct(std::string_view text) {
    // Many formats have no place for later instructions.
    if (messages_.size() > 1 || (messages_.size() == 1 && !last_is("system"))) {
      messages_.push_back({{"role", "user"}, {"content", text}});
    } else {
      append(current("system")["content"], "\n\n", text);
    }
  }

  void add(const Field& item) {
    const std::string_view type = item["type"].text("message");
    if (type == "message") {
      add_message(item);
    } else if (type == "reasoning") {
      append(current("assistant")["reasoning_content"], "",
             text_of(item["content"].is_unset() ? item["summary"] : item["content"]));
    } else if (type == "function_call") {
      if (item["status"].text() == "incomplete") return;  // its markup is in the text
      const Json function{{"name", item["name"].text()}, {"arguments", item["arguments"].text("{}")}};
      current("assistant")["tool_calls"].push_back(
          {{"id", item["call_id"].text()}, {"type", "function"}, {"function", function}});
    } else if (type == "function_call_output") {
      messages_.push_back(
          {{"role", "tool"}, {"tool_call_id", item["call_id"].text()}, {"content", text_of(item["output"])}});
    } else {
      item["type"].refuse("must be message, reasoning, function_call or function_call_output");
    }
  }

  Json take() { return std::move(messages_); }

 private:
  void add_message(const Field& item) {
    const std::string_view role = item["role"].text();
    const std::string text = text_of(item["content"]);
    if (role == "system" || role == "developer") return instruct(text);
    if (role == "assistant") return append(current("assistant")["content"], "", text);
    if (role != "user") item["role"].refuse("must be user, assistant, system or developer");
    messages_.push_back({{"role", role}, {"content", text}});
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

  Json messages_ = Json::array();
};

void add_tools(const Field& body, Json& chat) {
  for (const Field& tool : body["tools"].items()) {
    if (tool["type"].text() != "function") continue;  // one that OpenAI's own servers run or define
    Json function{{"name", tool["name"].text()},
                  {"description", tool["description"].text()},
                  {"parameters", tool["parameters"].json()}};
    if (tool["strict"].flag(false)) function["strict"] = true;
    chat["tools"].push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  const Field choice = body["tool_choice"];
  chat["tool_choice"] =
      !choice || choice.is_text() ? choice.json() : Json{{"function", {{"name", choice["name"].json()}}}};
}

}  // namespace

Json read_items(const Field& body, const ResponseStore& store) {
  Json items = Json::array();
  if (const Field id = body["previous_response_id"]) {
    const auto previous = store.find(id.text());
    if (!previous) id.refuse("names no response that this server still has. Send the whole conversation as input");
    items = Json::parse(previous->items);
  }
  if (!body["input"]) body["input"].refuse("is required");
  for (const Field& item : body["input"].items())
    items.push_back(item.is_text() ? Json{{"role", "user"}, {"content", item.text()}} : item.json());
  return items;
}

Json to_chat(const Field& body, const Json& items) {
  for (const char* key : {"background", "conversation", "prompt"}) {
    if (!body[key].is_unset()) body[key].refuse("is not supported. Leave it out");
  }
  MessageWriter messages;
  if (!body["instructions"].is_unset()) messages.instruct(body["instructions"].text());
  for (const Field& item : Field(items, "input").items()) messages.add(item);

  Json chat{{"reasoning_effort", body["reasoning"]["effort"].json()}};
  chat["messages"] = messages.take();
  for (const char* key : {"model", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "parallel_tool_calls",
                          "chat_template_kwargs", "lora_path"})
    chat[key] = body[key].json();
  add_tools(body, chat);
  if (const Field format = body["text"]["format"])
    chat["response_format"] = {{"type", format["type"].text()}, {"json_schema", format.json()}};
  return chat;
}

}  // namespace tandem::server::responses
