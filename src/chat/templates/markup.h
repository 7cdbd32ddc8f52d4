#pragma once

// How models mark their reasoning and their tool calls.

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chat/templates/chat_format.h"
#include "chat/templates/reasoning.h"
#include "tokenizer/tokenizer.h"

namespace tandem {

// A family of markups. It selects the tags that the parser accepts, misspelt ones included (see call_syntax.h).
enum class CallDialect : uint8_t { kDsml, kDeepseekV3, kKimi, kMinimax, kGlm, kHermes, kQwenCoder, kGranite };

// The markers as the model was trained to write them.
struct CallMarkup {
  std::string_view names;  // for --tool-call-parser, with spaces between
  CallDialect dialect;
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

// An assistant message's `tool_calls` as the model would write them, without the markup's lead. Arguments that hold no
// JSON object are written as none. Where calls are numbered, the first gets `first_number`.
std::string write_calls(const CallMarkup& markup, const nlohmann::ordered_json& tool_calls, int first_number = 0);

// From what the format writes for a call and for reasoning. The names, SGLang's, override that; "auto" does not, and
// "none" turns a parser off. Throws Error for an unknown one.
Markup choose_markup(const ChatFormat* format, const Tokenizer* tokenizer, std::string_view reasoning_parser,
                     std::string_view call_parser);

}  // namespace tandem
