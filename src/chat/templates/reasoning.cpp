#include "chat/templates/reasoning.h"

#include <algorithm>

#include "chat/templates/python_text.h"

namespace tandem {

ReasoningStart reasoning_start(std::string_view prompt, const std::optional<ReasoningMarkup>& markup) {
  prompt = python_rstrip(prompt);
  if (!markup || prompt.ends_with(kReasoningClose)) return ReasoningStart::kOver;
  return markup->always || prompt.ends_with(kReasoningOpen) ? ReasoningStart::kInside : ReasoningStart::kMayOpen;
}

// A tag counts whatever the prompt ended with, because models also repeat that tag.
std::optional<OutputOpening> read_opening(std::string_view text, ReasoningStart start) {
  constexpr size_t kMaxSpacesBeforeTag = 64;
  const size_t spaces = std::min({text.find_first_not_of(" \t\r\n"), text.size(), kMaxSpacesBeforeTag});
  text.remove_prefix(spaces);
  for (const std::string_view tag : {kReasoningOpen, kReasoningClose}) {
    if (text.starts_with(tag)) return OutputOpening{tag == kReasoningOpen, spaces + tag.size()};
    if (tag.starts_with(text)) return std::nullopt;
  }
  return OutputOpening{start == ReasoningStart::kInside, 0};
}

}  // namespace tandem
