#include "text/conversation.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/error.h"
#include "text/chat_format.h"

namespace tandem {
namespace {

using Json = Conversation::Json;

constexpr size_t kMaxOptions = 64;

// Measures JSON before anything recurses over it or copies it. Ordered objects take quadratic time to build.
class SizeCheck {
 public:
  void add(const Json& value, int depth = 1) {
    count_value();
    if (!value.is_structured()) return;
    check_depth(depth);
    if (value.is_object()) check_keys(value.size());
    for (const Json& inner : value) add(inner, depth + 1);
  }

  // JSON that is still text, and may not parse.
  void add_text(std::string_view text) {
    std::vector<size_t> keys_at_depth;
    bool in_string = false;
    for (size_t i = 0; i < text.size(); ++i) {
      const char c = text[i];
      if (c == '"') in_string = !in_string;
      if (in_string) {
        if (c == '\\') ++i;
      } else if (c == '{' || c == '[') {
        count_value();
        keys_at_depth.push_back(0);
        check_depth(static_cast<int>(keys_at_depth.size()));
      } else if (c == ',') {
        count_value();
      } else if (!keys_at_depth.empty()) {
        if (c == ':') check_keys(++keys_at_depth.back());
        if (c == '}' || c == ']') keys_at_depth.pop_back();
      }
    }
  }

 private:
  void count_value() {
    if (++values_ > kMaxChatValues) fail<BadRequest>("the conversation holds more than {} JSON values", kMaxChatValues);
  }

  static void check_depth(int depth) {
    if (depth > kMaxChatNesting) fail<BadRequest>("the conversation nests JSON more than {} deep", kMaxChatNesting);
  }

  static void check_keys(size_t keys) {
    if (keys > kMaxChatObjectKeys) fail<BadRequest>("a JSON object has more than {} keys", kMaxChatObjectKeys);
  }

  size_t values_ = 0;
};

std::string read_content(const Json& content, std::string_view part_separator) {
  if (content.is_null()) return {};
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array()) fail<BadRequest>("content must be a string or a list of text parts");
  std::string text;
  for (const Json& part : content) {
    const std::string type = text_member(part, "type");
    if (type != "text")
      fail<BadRequest>(
          "only content parts of type 'text' are supported, not '{:.40}': this server takes no images, audio or files",
          type);
    if (!member(part, "text").is_string()) fail<BadRequest>("a text part needs a string 'text'");
    if (&part != &content.front()) text += part_separator;
    text += text_member(part, "text");
  }
  return text;
}

void check_call(Json& call, SizeCheck& size) {
  if (text_member(member(call, "function"), "name").empty()) fail<BadRequest>("a tool call needs a function.name");
  Json& arguments = call["function"]["arguments"];
  if (arguments.is_null()) arguments = "{}";
  if (arguments.is_string()) {
    size.add_text(arguments.get_ref<const std::string&>());
  } else if (!arguments.is_object()) {
    fail<BadRequest>("a tool call's arguments must be a string of JSON or an object");
  }
}

Json read_message(const Json& given, std::string_view part_separator, SizeCheck& size) {
  const std::string role = text_member(given, "role");
  if (role.empty()) fail<BadRequest>("a message must be an object with a role");
  constexpr std::array kRoles = {"system", "developer", "user", "assistant", "tool", "latest_reminder"};
  if (std::ranges::find(kRoles, role) == kRoles.end()) {
    fail<BadRequest>("the role '{:.40}' is unknown; use system, developer, user, assistant or tool", role);
  }
  if (member(given, "content").is_null() && role != "assistant" && role != "system") {
    fail<BadRequest>("a {} message needs content", role);
  }

  Json message = Json::object();
  for (const auto& [key, value] : given.items()) {
    // Templates take the mere presence of tool_calls for a call.
    if (!value.is_null() && (key != "tool_calls" || !value.empty())) message[key] = value;
  }
  message["content"] = read_content(member(given, "content"), part_separator);
  for (const char* key : {"reasoning_content", "tool_call_id", "name"}) text_member(message, key);
  // Some clients send it back under vLLM's name.
  if (const Json& alias = member(given, "reasoning"); alias.is_string() && !message.contains("reasoning_content"))
    message["reasoning_content"] = alias;
  if (const auto calls = message.find("tool_calls"); calls != message.end()) {
    if (!calls->is_array()) fail<BadRequest>("tool_calls must be a list");
    for (Json& call : *calls) check_call(call, size);
  }
  return message;
}

Json read_response_schema(const Json& format) {
  const std::string type = text_member(format, "type");
  if (format.is_null() || type == "text") return nullptr;
  if (type == "json_object") return {{"type", "object"}};
  const Json& schema = member(member(format, "json_schema"), "schema");
  if (type != "json_schema" || !schema.is_object()) {
    fail<BadRequest>("response_format must have the type text, json_object, or json_schema with a json_schema.schema");
  }
  return schema;
}

Json read_options(const Json& request) {
  const Json& given = member(request, "chat_template_kwargs");
  if (!given.is_null() && (!given.is_object() || given.size() > kMaxOptions)) {
    fail<BadRequest>("chat_template_kwargs must be an object with at most {} keys", kMaxOptions);
  }
  Json options = given.is_null() ? Json::object() : given;
  if (std::string effort = text_member(request, "reasoning_effort"); !effort.empty()) {
    options["reasoning_effort"] = std::move(effort);
  }
  return options;
}

}  // namespace

Conversation::Conversation(const Json& request, std::string_view part_separator) {
  const Json& given = member(request, "messages");
  if (!given.is_array() || given.empty() || given.size() > kMaxChatMessages) {
    fail<BadRequest>("messages must be a list of 1 to {} messages", kMaxChatMessages);
  }
  SizeCheck size;
  for (const char* key : {"messages", "tools", "response_format", "chat_template_kwargs"})
    size.add(member(request, key));

  for (const Json& message : given) {
    try {
      messages.push_back(read_message(message, part_separator, size));
    } catch (const BadRequest& error) {
      fail<BadRequest>("messages[{}]: {}", messages.size(), error.what());
    }
  }
  check_tools(member(request, "tools"));
  if (!member(request, "tools").empty()) tools = member(request, "tools");
  response_schema = read_response_schema(member(request, "response_format"));
  options = read_options(request);

  continue_final_message = flag_member(request, "continue_final_message", false);
  add_generation_prompt = flag_member(request, "add_generation_prompt", !continue_final_message);
  if (continue_final_message) {
    if (add_generation_prompt) fail<BadRequest>("continue_final_message and add_generation_prompt cannot both be true");
    if (messages.back()["role"] != "assistant" || messages.back().contains("tool_calls")) {
      fail<BadRequest>("continue_final_message needs a last message from the assistant, without tool calls");
    }
  }
}

const Json& member(const Json& object, const char* key) {
  static const Json kNull;
  const auto value = object.find(key);
  return value == object.end() ? kNull : *value;
}

bool flag_member(const Json& object, const char* key, bool fallback) {
  const Json& value = member(object, key);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) fail<BadRequest>("{} must be true or false", key);
  return value.get<bool>();
}

std::string text_member(const Json& object, const char* key) {
  const Json& value = member(object, key);
  if (value.is_null()) return {};
  if (!value.is_string()) fail<BadRequest>("{} must be a string", key);
  return value.get<std::string>();
}

void check_tools(const Json& tools) {
  if (!tools.is_null() && !tools.is_array()) fail<BadRequest>("tools must be a list");
  for (const Json& tool : tools) {
    if (text_member(member(tool, "function"), "name").empty()) fail<BadRequest>("each tool needs a function.name");
  }
}

std::optional<Json> parse_arguments(const Json& call) {
  const Json& given = member(member(call, "function"), "arguments");
  Json arguments =
      given.is_string() ? Json::parse(given.get_ref<const std::string&>(), nullptr, /*allow_exceptions=*/false) : given;
  if (!arguments.is_object()) return std::nullopt;
  return std::make_optional(std::move(arguments));
}

}  // namespace tandem
