#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

// A chat request whose shape has been checked.
struct Conversation {
  using Json = nlohmann::ordered_json;

  // Throws BadRequest. Text parts are joined with part_separator.
  Conversation(const Json& request, std::string_view part_separator);

  // Each has a string role and a string content, and no null fields. Each of its tool_calls has a function with a
  // string name, and arguments that are a string or an object.
  Json messages = Json::array();
  Json tools;                     // null, or objects whose function has a name
  Json response_schema;           // null for free text
  Json options = Json::object();  // chat_template_kwargs and reasoning_effort
  bool continue_final_message = false;
  bool add_generation_prompt = true;
};

// Null if absent.
const Conversation::Json& member(const Conversation::Json& object, const char* key);

// These throw BadRequest for a member of another type.
bool flag_member(const Conversation::Json& object, const char* key, bool fallback);
std::string text_member(const Conversation::Json& object, const char* key);  // empty if absent

// Checks a list of tools, or null.
void check_tools(const Conversation::Json& tools);

// A call's arguments as an object. Nothing if they are a string that holds no JSON object.
std::optional<Conversation::Json> parse_arguments(const Conversation::Json& call);

}  // namespace tandem
