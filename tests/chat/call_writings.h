#pragma once

#include <fmt/core.h>

#include <numeric>
#include <ostream>
#include <string>
#include <vector>

#include "support/answers.h"

namespace tandem {

inline void PrintTo(const AnswerPart& part, std::ostream* out) {
  *out << fmt::format("{{kind {}, state {}, '{}', '{}'}}", +part.kind, +part.state, part.name, part.text);
}

namespace test {

using Arguments = nlohmann::ordered_json;

// How each family writes a call, with {0} for its name and {1} for its arguments; and an argument, with {0} for its
// key, {1} for its value and {2} for whether that is a string.
struct Writing {
  const char* parser;
  const char* before;
  const char* call;
  const char* argument;
  const char* after;
  const char* between = "";
};

inline constexpr const char* kDsmlCall = "<｜DSML｜invoke name=\"{0}\">\n{1}</｜DSML｜invoke>\n";
inline constexpr const char* kDsmlArgument = "<｜DSML｜parameter name=\"{0}\" string=\"{2}\">{1}</｜DSML｜parameter>\n";
inline constexpr Writing kWritings[] = {
    {"deepseekv4", "\n\n<｜DSML｜tool_calls>\n", kDsmlCall, kDsmlArgument, "</｜DSML｜tool_calls>"},
    {"deepseekv32", "\n\n<｜DSML｜function_calls>\n", kDsmlCall, kDsmlArgument, "</｜DSML｜function_calls>"},
    {"deepseekv31", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>{0}<｜tool▁sep｜>{1}<｜tool▁call▁end｜>", nullptr,
     "<｜tool▁calls▁end｜>"},
    {"deepseekv3", "<｜tool▁calls▁begin｜>",
     "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{0}\n```json\n{1}\n```<｜tool▁call▁end｜>\n", nullptr,
     "<｜tool▁calls▁end｜>"},
    {"kimi_k2", "<|tool_calls_section_begin|>",
     "<|tool_call_begin|>functions.{0}:12<|tool_call_argument_begin|>{1}<|tool_call_end|>", nullptr,
     "<|tool_calls_section_end|>"},
    {"minimax-m2", "\n<minimax:tool_call>\n", "<invoke name=\"{0}\">\n{1}</invoke>\n",
     "<parameter name=\"{0}\">{1}</parameter>\n", "</minimax:tool_call>"},
    {"glm45", "", "\n<tool_call>{0}\n{1}</tool_call>", "<arg_key>{0}</arg_key>\n<arg_value>{1}</arg_value>\n", ""},
    {"glm47", "", "<tool_call>{0}{1}</tool_call>", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>", ""},
    {"qwen25", "", "\n<tool_call>\n{{\"name\": \"{0}\", \"arguments\": {1}}}\n</tool_call>", nullptr, ""},
    {"qwen3_coder", "", "\n<tool_call>\n<function={0}>\n{1}</function>\n</tool_call>",
     "<parameter={0}>\n{1}\n</parameter>\n", ""},
    {"granite", "<tool_call>[", R"({{"name": "{0}", "arguments": {1}}})", nullptr, "]", ", "},
};

inline AnswerParser::Options options_for(const char* parser, ReasoningStart start = ReasoningStart::kOver,
                                         bool trims = true) {
  return parser_options(*choose_markup(nullptr, nullptr, "none", parser).calls, start, trims);
}

// Of the tool `edit`.
inline std::string written(const Writing& writing, const std::vector<Arguments>& calls, int indent = -1) {
  std::string text = writing.before;
  for (const Arguments& call : calls) {
    std::string arguments = writing.argument == nullptr ? call.dump(indent) : "";
    for (const auto& [key, value] : call.items()) {
      if (writing.argument == nullptr) break;
      arguments += fmt::format(fmt::runtime(writing.argument), key,
                               value.is_string() ? value.get<std::string>() : value.dump(), value.is_string());
    }
    if (&call != calls.data()) text += writing.between;
    text += fmt::format(fmt::runtime(writing.call), "edit", arguments);
  }
  return text + writing.after;
}

inline std::vector<size_t> every_byte(std::string_view text) {
  std::vector<size_t> cuts(text.size());
  std::iota(cuts.begin(), cuts.end(), 0);
  return cuts;
}

}  // namespace test
}  // namespace tandem
