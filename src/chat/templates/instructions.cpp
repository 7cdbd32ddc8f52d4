#include "chat/templates/instructions.h"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <utility>

#include "chat/templates/reasoning.h"

namespace tandem {
namespace {

using Json = Conversation::Json;

bool can_carry_instructions(const Json& message) { return has_role(message, "user") || has_role(message, "tool"); }

// Tells it from the text that it joins, with the tag that coding agents use for this.
std::string as_reminder(const std::string& text) {
  constexpr std::string_view kOpen = "<system-reminder>";
  return text.starts_with(kOpen) ? text : fmt::format("{}\n{}\n</system-reminder>", kOpen, text);
}

void append_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

void add_as_user_turn(Json& placed, std::string text, const std::string& opening) {
  // In an assistant's text, templates drop what precedes </think>.
  const bool joins = !opening.empty() && !placed.empty() && has_role(placed.back(), "assistant") &&
                     !placed.back().contains("tool_calls") && text.find(kReasoningClose) == std::string::npos;
  if (joins) {
    content_of(placed.back()).append(opening).append(text);
  } else {
    placed.push_back(make_message("user", std::move(text)));
  }
}

}  // namespace

void attach_instructions(Json& messages, const InstructionFilter& misplaced, const std::string& user_turn_opening) {
  const Json nothing;
  Json placed = Json::array();
  std::string waiting;  // for the next message
  for (Json& message : messages) {
    const Json& previous = placed.empty() ? nothing : placed.back();
    if (is_instruction(message) && misplaced(message, previous)) {
      if (content_of(message).empty()) continue;
      append_paragraph(can_carry_instructions(previous) ? content_of(placed.back()) : waiting,
                       as_reminder(content_of(message)));
      continue;
    }
    if (!waiting.empty() && can_carry_instructions(message)) {
      append_paragraph(waiting, content_of(message));
      content_of(message) = std::exchange(waiting, {});
    }
    if (!waiting.empty()) add_as_user_turn(placed, std::exchange(waiting, {}), user_turn_opening);
    placed.push_back(std::move(message));
  }
  if (!waiting.empty() || placed.empty()) add_as_user_turn(placed, std::move(waiting), user_turn_opening);
  messages = std::move(placed);
}

void join_leading_system_messages(Json& messages) {
  auto& list = messages.get_ref<Json::array_t&>();
  const auto end = std::ranges::find_if_not(list, [](const Json& message) { return has_role(message, "system"); });
  if (end == list.begin()) return;
  for (auto next = list.begin() + 1; next != end; ++next) {
    content_of(list.front()).append("\n\n").append(content_of(*next));
  }
  list.erase(list.begin() + 1, end);
}

}  // namespace tandem
