#include "chat/grammar/schema/token_masks.h"

#include <gtest/gtest.h>

#include <random>

#include "chat/grammar/answer_grammar.h"

namespace tandem::schema {
namespace {

// Every byte, and strings of pieces that begin and end inside escapes, characters and markers.
std::vector<std::string> awkward_tokens(std::mt19937& random) {
  const std::vector<std::string> pieces{"a", "ab", "1", "\"", "\\", "n",    "u00e", "9", ",",
                                        ":", "}",  "]", " ",  "\n", "\xc3", "\xa9", "<", "/parameter>"};
  std::vector<std::string> tokens(1);
  for (int byte = 0; byte < 256; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  for (int i = 0; i < 200; ++i) {
    std::string& token = tokens.emplace_back();
    for (size_t count = 1 + random() % 4; count > 0; --count) token += pieces[random() % pieces.size()];
  }
  return tokens;
}

TEST(TokenMasks, AllowJustTheTokensThatTheMachineAccepts) {
  const auto parameters =
      nlohmann::ordered_json::parse(R"({"type": "object", "required": ["a", "b", "c"], "properties": {
    "a": {"type": "string", "minLength": 3, "maxLength": 5},
    "b": {"type": "array", "maxItems": 2, "items": {"type": ["string", "number"], "pattern": "^[a-zé]+1", "maxLength": 6}},
    "c": {"type": "object", "maxProperties": 2, "additionalProperties": {"type": "string"}}}})");
  const nlohmann::ordered_json tool{{"function", {{"name", "f"}, {"parameters", parameters}, {"strict", true}}}};
  const CallMarkup& markup = *choose_markup(nullptr, nullptr, "none", "qwen3_coder").calls;
  std::mt19937 random(1);
  const TokenMasks masks(awkward_tokens(random));
  const auto count = static_cast<int32_t>(masks.texts().size());

  for (const auto& format : {answer_grammar::schema(parameters, true),
                             answer_grammar::calls(markup, nlohmann::ordered_json::array({tool}), false)}) {
    const auto rules = answer_grammar::after_reasoning({}, ReasoningStart::kOver, format);
    for (int run = 0; run < 3; ++run) {
      Machine machine(*rules.program);
      for (int step = 0; step < 200 && !machine.can_end(); ++step) {
        TokenMask mask((count + 31) / 32);
        TokenMask expected = mask;
        std::vector<int32_t> allowed;
        for (int32_t token = 1; token < count; ++token) {
          Machine trial = machine;
          trial.accept(masks.texts()[token]);
          if (trial.threads().empty()) continue;
          allow(expected, token);
          allowed.push_back(token);
        }
        masks.fill(machine, mask);
        ASSERT_EQ(mask, expected) << "at step " << step;
        ASSERT_FALSE(allowed.empty());
        machine.accept(masks.texts()[allowed[random() % allowed.size()]]);
      }
    }
  }
}

}  // namespace
}  // namespace tandem::schema
