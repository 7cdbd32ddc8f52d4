#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

// A chat request whose shape has been checked.
struct Conversation {
  using Json = nlohmann::ordered_json;

  // Throws BadRequest. Parts are joined with part_separator; a picture, sound or file becomes a note.
  Conversation(const Json& request, std::string_view part_separator);

  // Each has a string role and a string content, and no null fields. Only an assistant's has tool_calls. Each call has
  // a function with a string name, and arguments that are an object or, if they hold no JSON object, a string.
  Json messages = Json::array();
  Json tools;                     // null, or objects whose function has a name
  Json response_schema;           // null for free text
  Json options = Json::object();  // chat_template_kwargs and reasoning_effort
  bool continue_final_message = false;
  bool add_generation_prompt = true;
};

Conversation::Json make_message(std::string_view role, std::string content);
bool has_role(const Conversation::Json& message, std::string_view role);
// A system or developer message, or DeepSeek-V4's latest_reminder.
bool is_instruction(const Conversation::Json& message);
std::string& content_of(Conversation::Json& message);

// Null if absent.
const Conversation::Json& member(const Conversation::Json& object, const char* key);

// These throw BadRequest for a member of another type.
bool flag_member(const Conversation::Json& object, const char* key, bool fallback);
std::string text_member(const Conversation::Json& object, const char* key);  // empty if absent

// Checks a list of tools, or null.
void check_tools(const Conversation::Json& tools);

// A call's arguments as an object. Nothing if they are a string that holds no JSON object.
std::optional<Conversation::Json> parse_arguments(const Conversation::Json& call);

// Makes arguments that are still a string the value of the key "arguments", as DeepSeek's encoders do.
void wrap_broken_arguments(Conversation::Json& call);

}  // namespace tandem
