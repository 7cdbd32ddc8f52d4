#include "text/jinja_format.h"

#include <string_view>
#include <utility>

#include "base/error.h"
#include "text/conversation.h"
#include "text/python_text.h"

namespace tandem {
namespace {

using Json = Conversation::Json;

// Follows a message that is to be continued, to show where it ends in the prompt. A space comes after it, to show
// whether the template trims messages.
constexpr std::string_view kEndMark = "TANDEM_END_OF_CONTINUED_MESSAGE";

std::string cut_at_end_mark(std::string_view prompt) {
  const size_t mark = prompt.rfind(kEndMark);
  if (mark == std::string_view::npos) fail<BadRequest>("the chat template drops the message that is to be continued");
  const bool trims = !prompt.substr(mark + kEndMark.size()).starts_with(' ');
  return std::string(trims ? python_rstrip(prompt.substr(0, mark)) : prompt.substr(0, mark));
}

// Returns whether the messages hold any call.
bool parse_all_arguments(Json& messages) {
  bool found = false;
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    found = true;
    for (Json& call : message["tool_calls"]) {
      if (std::optional<Json> arguments = parse_arguments(call)) call["function"]["arguments"] = std::move(*arguments);
    }
  }
  return found;
}

// Most templates want a call's arguments as an object. Those that want the client's string fail on an object.
std::string render_either_way(const JinjaTemplate& chat_template, Json variables, Json messages) {
  variables["messages"] = messages;
  const bool has_calls = parse_all_arguments(variables["messages"]);
  try {
    return chat_template(variables);
  } catch (const BadRequest& error) {
    if (!has_calls) throw;
    variables["messages"] = std::move(messages);
    try {
      return chat_template(variables);
    } catch (const BadRequest&) {
      throw BadRequest(error.what());
    }
  }
}

bool shows_developers(const JinjaTemplate& chat_template) try {
  const Json variables = Json::parse(R"({"bos_token": "", "eos_token": "", "add_generation_prompt": true,
    "messages": [{"role": "developer", "content": "INSTRUCTION"}, {"role": "user", "content": "?"}]})");
  return chat_template(variables).find("INSTRUCTION") != std::string::npos;
} catch (const BadRequest&) {
  return false;
}

}  // namespace

JinjaFormat::JinjaFormat(JinjaTemplate plain_template, JinjaTemplate tool_template,
                         std::map<std::string, std::string> named_tokens)
    : plain_template_(std::move(plain_template)),
      tool_template_(std::move(tool_template)),
      named_tokens_(std::move(named_tokens)),
      knows_developers_(shows_developers(plain_template_)) {}

std::string JinjaFormat::render(const Json& request) const {
  Conversation conversation(request, "\n");
  const JinjaTemplate& chat_template = conversation.tools.is_null() ? plain_template_ : tool_template_;

  for (Json& message : conversation.messages) {
    if (!knows_developers_ && message["role"] == "developer") message["role"] = "system";
  }

  Json variables = {{"documents", nullptr}};
  for (const auto& [name, token] : named_tokens_) variables[name] = token;
  for (const char* name : {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
    if (conversation.options.contains(name))
      fail<BadRequest>("{} belongs beside chat_template_kwargs, not in it", name);
  }
  variables.update(conversation.options);
  variables["tools"] = std::move(conversation.tools);
  variables["add_generation_prompt"] = conversation.add_generation_prompt;

  if (conversation.continue_final_message) {
    conversation.messages.back()["content"].get_ref<std::string&>().append(kEndMark).append(" ");
  }
  std::string prompt = render_either_way(chat_template, std::move(variables), std::move(conversation.messages));
  return conversation.continue_final_message ? cut_at_end_mark(prompt) : prompt;
}

}  // namespace tandem
