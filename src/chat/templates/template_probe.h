#pragma once

// Finds out what a chat template drops, moves or refuses, by rendering made-up conversations.

#include <array>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>
#include <string_view>

#include "chat/templates/chat_format.h"

namespace tandem {

// From the least to the most.
inline constexpr std::array<std::string_view, 8> kReasoningEfforts = {"none", "minimal", "low", "medium",
                                                                      "high", "xhigh",   "max", "ultra"};

struct TemplateTraits {
  FormatTraits format;
  bool drops_last_question = false;

  // Of the roles system, developer and latest_reminder:
  std::set<std::string> roles_at_top;    // those that are shown as the first message
  std::set<std::string> roles_in_place;  // those that are shown wherever they stand, and change nothing before them
  bool separates_leading_system_messages = false;
  std::string user_turn_opening;  // see attach_instructions()

  bool wants_argument_strings = false;
  bool shows_broken_arguments = false;  // a string that holds no JSON object
  std::set<std::string, std::less<>> refused_efforts;
};

// `render` takes the template's variables, and throws BadRequest where the template fails.
TemplateTraits probe_template(const std::function<std::string(nlohmann::ordered_json)>& render, bool with_tools);

}  // namespace tandem
