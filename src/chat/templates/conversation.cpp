#include "chat/templates/conversation.h"

#include <utility>
#include <vector>

#include "base/error.h"
#include "chat/templates/chat_format.h"
#include "chat/templates/python_json.h"
#include "chat/templates/python_text.h"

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

// Empty for a type of part that is not media.
std::string_view media_name(std::string_view type) {
  if (type == "image_url" || type == "input_image" || type == "image") return "An image";
  if (type == "input_audio" || type == "audio_url" || type == "audio") return "An audio clip";
  if (type == "video_url" || type == "video") return "A video";
  return type == "file" || type == "input_file" ? "A file" : "";
}

// A client can leave media out of the question that it is asking, but not out of its history.
std::string read_part(const Json& part, bool in_open_question) {
  const std::string type = text_member(part, "type");
  if (type == "text" || type == "refusal") {
    if (!member(part, type.c_str()).is_string()) fail<BadRequest>("a {0} part needs a string '{0}'", type);
    return text_member(part, type.c_str());
  }
  if (in_open_question || media_name(type).empty()) {
    fail<BadRequest>(
        "only content parts of type 'text' are supported, not '{:.40}': this server takes no images, audio or files",
        type);
  }
  return fmt::format("[{} was left out here: this model can read only text.]", media_name(type));
}

std::string read_content(const Json& message, std::string_view part_separator, bool is_open_question) {
  const Json& content = member(message, "content");
  if (content.is_null() && is_open_question) fail<BadRequest>("the last user message needs content");
  if (content.is_null()) return text_member(message, "refusal");
  if (content.is_string()) return content.get<std::string>();
  if (!content.is_array() && has_role(message, "tool")) return python_json(content);
  if (!content.is_array()) fail<BadRequest>("content must be a string or a list of text parts");
  std::string text;
  for (const Json& part : content) {
    if (&part != &content.front()) text += part_separator;
    text += read_part(part, is_open_question);
  }
  return text;
}

// Any arguments are taken: a call that was cut off must not lock its conversation.
void read_call(Json& call, SizeCheck& size) {
  if (!member(member(call, "function"), "name").is_string()) fail<BadRequest>("a tool call needs a function.name");
  if (member(call, "type").is_null()) call["type"] = "function";
  Json& arguments = call["function"]["arguments"];
  if (arguments.is_object()) return;
  if (!arguments.is_string()) arguments = python_json(arguments);
  const std::string_view text = python_lstrip(arguments.get_ref<const std::string&>());
  if (text.empty() || text == "null") {
    arguments = Json::object();
  } else if (text.starts_with('{')) {
    size.add_text(text);
    if (std::optional<Json> parsed = parse_arguments(call)) arguments = std::move(*parsed);
  }
}

void read_calls(Json& message, SizeCheck& size) {
  // OpenAI's older form of a call.
  if (message.contains("function_call") && !message.contains("tool_calls")) {
    Json call = {{"function", std::move(message["function_call"])}};
    message.erase("function_call");
    message["tool_calls"].push_back(std::move(call));
  }
  const auto calls = message.find("tool_calls");
  if (calls == message.end()) return;
  if (!has_role(message, "assistant")) fail<BadRequest>("only an assistant message can have tool_calls");
  if (!calls->is_array()) fail<BadRequest>("tool_calls must be a list");
  for (Json& call : *calls) read_call(call, size);
}

Json read_message(const Json& given, std::string_view part_separator, bool is_open_question, SizeCheck& size) {
  const std::string role = text_member(given, "role");
  if (role.empty()) fail<BadRequest>("a message must be an object with a role");
  if (!is_instruction(given) && role != "user" && role != "assistant" && role != "tool") {
    fail<BadRequest>("the role '{:.40}' is unknown; use system, developer, user, assistant or tool", role);
  }

  Json message = Json::object();
  auto& members = message.get_ref<Json::object_t&>();
  members.reserve(given.size() + 3);  // an ordered object copies its members when it grows
  for (const auto& [key, value] : given.items()) {
    // Templates take the mere presence of tool_calls for a call.
    if (value.is_null() || (key == "tool_calls" && value.empty())) continue;
    members.emplace_back(key, key == "content" ? Json() : value);
  }
  message["content"] = read_content(given, part_separator, is_open_question);
  for (const char* key : {"reasoning_content", "tool_call_id", "name"}) text_member(message, key);
  // Some clients send it back under vLLM's name.
  if (const Json& alias = member(given, "reasoning"); alias.is_string() && !message.contains("reasoning_content"))
    message["reasoning_content"] = alias;
  read_calls(message, size);
  return message;
}

// The last user message, unless an assistant has answered it. Null if there is none.
const Json* find_open_question(const Json& messages, bool last_is_continued) {
  for (auto message = messages.rbegin() + (last_is_continued ? 1 : 0); message != messages.rend(); ++message) {
    if (has_role(*message, "assistant")) break;
    if (has_role(*message, "user")) return &*message;
  }
  return nullptr;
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
  // Some clients spell out that they have no preference.
  if (const Json& effort = member(options, "reasoning_effort"); effort == "default" || effort == "auto") {
    options.erase("reasoning_effort");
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

  continue_final_message = flag_member(request, "continue_final_message", false);
  const Json* open_question = find_open_question(given, continue_final_message);
  for (const Json& message : given) {
    try {
      messages.push_back(read_message(message, part_separator, &message == open_question, size));
    } catch (const BadRequest& error) {
      fail<BadRequest>("messages[{}]: {}", messages.size(), error.what());
    }
  }
  check_tools(member(request, "tools"));
  if (!member(request, "tools").empty()) tools = member(request, "tools");
  response_schema = read_response_schema(member(request, "response_format"));
  options = read_options(request);

  add_generation_prompt = flag_member(request, "add_generation_prompt", !continue_final_message);
  if (continue_final_message) {
    if (add_generation_prompt) fail<BadRequest>("continue_final_message and add_generation_prompt cannot both be true");
    if (messages.back()["role"] != "assistant" || messages.back().contains("tool_calls")) {
      fail<BadRequest>("continue_final_message needs a last message from the assistant, without tool calls");
    }
  }
}

Json make_message(std::string_view role, std::string content) {
  Json message = {{"role", role}, {"content", ""}};
  content_of(message) = std::move(content);
  return message;
}

bool has_role(const Json& message, std::string_view role) {
  const Json& given = member(message, "role");
  return given.is_string() && given.get_ref<const std::string&>() == role;
}

bool is_instruction(const Json& message) {
  return has_role(message, "system") || has_role(message, "developer") || has_role(message, "latest_reminder");
}

std::string& content_of(Json& message) { return message["content"].get_ref<std::string&>(); }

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

void wrap_broken_arguments(Json& call) {
  Json& arguments = call["function"]["arguments"];
  if (arguments.is_string()) arguments = Json{{"arguments", std::move(arguments)}};
}

}  // namespace tandem
