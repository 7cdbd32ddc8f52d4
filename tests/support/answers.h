#pragma once

#include <nlohmann/json.hpp>
#include <span>

#include "chat/parsers/answer_parser.h"

namespace tandem::test {

inline AnswerParser::Options parser_options(const CallMarkup& calls, ReasoningStart start, bool trims) {
  static const auto kTypes = std::make_shared<ToolTypes>(nlohmann::ordered_json::parse(R"([{"function": {
    "name": "edit", "parameters": {"$defs": {"Range": {"type": "object"}}, "properties": {
      "text": {"type": "string"}, "line": {"type": "integer"}, "force": {"type": "boolean"}, "tags": {"type": "array"},
      "range": {"$ref": "#/$defs/Range"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
      "mode": {"enum": ["1", "2"]}}}}},
    {"function": {"name": "save"}}])"));
  return {ReasoningMarkup{.trims_newlines = trims}, start, &calls, kTypes};
}

// Pushes the pieces between `cuts`, which ascend.
inline Answer parse_answer(const AnswerParser::Options& options, std::string_view text,
                           std::span<const size_t> cuts = {}, bool ends_turn = true) {
  AnswerParser parser(options);
  size_t start = 0;
  for (const size_t cut : cuts) {
    parser.push(text.substr(start, cut - start));
    start = cut;
  }
  parser.push(text.substr(start));
  parser.finish(ends_turn);
  return parser.answer();
}

}  // namespace tandem::test
