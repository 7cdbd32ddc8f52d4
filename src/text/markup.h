#pragma once

// How models mark their reasoning and their tool calls.

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "text/chat_format.h"
#include "text/tokenizer.h"

namespace tandem {

inline constexpr std::string_view kReasoningOpen = "<think>";
inline constexpr std::string_view kReasoningClose = "</think>";

struct ReasoningMarkup {
  bool trims_newlines = true;  // the chat format puts them back around the reasoning
  bool always = false;         // an answer starts inside it, unless the prompt has closed it
};

// The markers are as the model was trained to write them, and are read whatever their white space.
struct CallMarkup {
  std::string_view names;       // for --tool-call-parser, with spaces between
  std::string_view lead;        // newlines that part the calls from the text before them
  std::string_view block_open;  // empty if each call stands alone
  std::string_view block_close;
  std::string_view call_open;  // the name follows
  std::string_view name_close;
  std::string_view call_close;
  std::string_view between_calls;
  bool numbers_calls = false;  // a name is written as functions.NAME:N, which is also the call's id in histories

  // Without these, the arguments are one JSON object.
  std::string_view key_open;
  std::string_view key_close;       // the value follows
  std::string_view json_key_close;  // if there is one, key_close announces a string
  std::string_view value_close;
  std::string_view grammar_style = "json";  // xgrammar's name for this way of writing arguments

  // What first shows that calls follow.
  [[nodiscard]] std::string_view trigger() const;
};

struct Markup {
  std::optional<ReasoningMarkup> reasoning;
  const CallMarkup* calls = nullptr;
  bool format_omits_tools = false;  // it writes calls, but leaves declaring the tools to its caller

  // The special tokens that a parser needs to see.
  [[nodiscard]] std::vector<int32_t> tokens(const Tokenizer& tokenizer) const;
};

std::span<const CallMarkup> call_markups();

// From what the format writes for a call and for reasoning. The names, SGLang's, override that; "auto" does not, and
// "none" turns a parser off. Throws Error for an unknown one.
Markup choose_markup(const ChatFormat* format, const Tokenizer* tokenizer, std::string_view reasoning_parser,
                     std::string_view call_parser);

}  // namespace tandem
