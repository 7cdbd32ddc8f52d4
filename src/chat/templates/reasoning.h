#pragma once

// How models mark their reasoning.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tandem {

inline constexpr std::string_view kReasoningOpen = "<think>";
inline constexpr std::string_view kReasoningClose = "</think>";

struct ReasoningMarkup {
  bool trims_newlines = true;  // the chat format puts them back around the reasoning
  bool always = false;         // an answer starts inside it, unless the prompt has closed it
};

// Where a prompt leaves the model.
enum class ReasoningStart : uint8_t { kInside, kMayOpen, kOver };

ReasoningStart reasoning_start(std::string_view prompt, const std::optional<ReasoningMarkup>& markup);

struct OutputOpening {
  bool reasons;
  size_t tag_bytes;  // of a leading <think> or </think>, with the white space before it
};

// Whether an output that begins with `text` begins with reasoning. Nothing until enough of it has come.
std::optional<OutputOpening> read_opening(std::string_view text, ReasoningStart start);

}  // namespace tandem
