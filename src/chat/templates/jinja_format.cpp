#include "chat/templates/jinja_format.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "chat/templates/conversation.h"
#include "chat/templates/instructions.h"
#include "chat/templates/python_json.h"
#include "chat/templates/python_text.h"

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

void fit_arguments(const TemplateTraits& traits, Json& messages) {
  for (Json& message : messages) {
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) {
      if (!traits.shows_broken_arguments) wrap_broken_arguments(call);
      Json& arguments = call["function"]["arguments"];
      if (traits.wants_argument_strings && arguments.is_object()) arguments = python_json(arguments);
    }
  }
}

void fit_instructions(const TemplateTraits& traits, Json& messages) {
  for (Json& message : messages) {
    const auto& known = &message == &messages.front() ? traits.roles_at_top : traits.roles_in_place;
    if (is_instruction(message) && !known.contains(text_member(message, "role"))) message["role"] = "system";
  }
  if (!traits.separates_leading_system_messages) join_leading_system_messages(messages);
  const auto misplaced = [&](const Json& message, const Json& previous) {
    const bool leads = previous.is_null() || (has_role(previous, "system") && traits.separates_leading_system_messages);
    return !(leads ? traits.roles_at_top : traits.roles_in_place).contains(text_member(message, "role"));
  };
  attach_instructions(messages, misplaced, traits.user_turn_opening);
}

// An effort that the template refuses becomes the nearest that it takes, the higher of two.
void fit_effort(const TemplateTraits& traits, Json& options) {
  const Json& given = member(options, "reasoning_effort");
  if (!given.is_string() || !traits.refused_efforts.contains(given.get_ref<const std::string&>())) return;
  const auto level = std::ranges::find(kReasoningEfforts, given.get<std::string>()) - kReasoningEfforts.begin();
  for (std::ptrdiff_t distance = 1; distance < std::ssize(kReasoningEfforts); ++distance) {
    for (const std::ptrdiff_t other : {level + distance, level - distance}) {
      if (other < 0 || other >= std::ssize(kReasoningEfforts)) continue;
      if (traits.refused_efforts.contains(kReasoningEfforts[other])) continue;
      options["reasoning_effort"] = kReasoningEfforts[other];
      return;
    }
  }
}

}  // namespace

JinjaFormat::JinjaFormat(const std::string& plain_source, const std::string& tool_source,
                         std::map<std::string, std::string> named_tokens)
    : named_tokens_(std::move(named_tokens)),
      plain_(load(plain_source, /*with_tools=*/false)),
      for_tools_(load(tool_source, /*with_tools=*/true)) {}

JinjaFormat::Template JinjaFormat::load(const std::string& source, bool with_tools) const {
  Template loaded;
  loaded.render = [render = compile_jinja(source), tokens = named_tokens_](Json variables) {
    for (const auto& [name, token] : tokens) variables.emplace(name, token);
    variables.emplace("documents", nullptr);
    return render(std::move(variables));
  };
  loaded.traits = probe_template(loaded.render, with_tools);
  if (loaded.traits.drops_last_question) fail("it leaves out the last user message");
  loaded.traits.format.fixed_text += source;  // for the markers in branches that no probe takes
  return loaded;
}

std::string JinjaFormat::write(Conversation conversation) const {
  const Template& chosen = conversation.tools.is_null() ? plain_ : for_tools_;
  for (const char* name : {"messages", "tools", "add_generation_prompt", "continue_final_message"}) {
    if (conversation.options.contains(name))
      fail<BadRequest>("{} belongs beside chat_template_kwargs, not in it", name);
  }
  fit_arguments(chosen.traits, conversation.messages);
  fit_instructions(chosen.traits, conversation.messages);
  fit_effort(chosen.traits, conversation.options);
  if (conversation.continue_final_message) content_of(conversation.messages.back()).append(kEndMark).append(" ");

  Json variables = std::move(conversation.options);
  // An ordered object copies its members when it grows.
  variables.get_ref<Json::object_t&>().reserve(variables.size() + named_tokens_.size() + 4);
  variables["messages"] = std::move(conversation.messages);
  variables["tools"] = std::move(conversation.tools);
  variables["add_generation_prompt"] = conversation.add_generation_prompt;
  std::string prompt = chosen.render(std::move(variables));
  if (conversation.continue_final_message) return cut_at_end_mark(prompt);
  return prompt;
}

}  // namespace tandem
