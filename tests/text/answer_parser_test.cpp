#include <fmt/core.h>
#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "support/answers.h"

namespace tandem {

void PrintTo(const AnswerPart& part, std::ostream* out) {
  *out << fmt::format("{{kind {}, state {}, '{}', '{}'}}", +part.kind, +part.state, part.name, part.text);
}

namespace {

using Arguments = nlohmann::ordered_json;
using test::parse_answer;

// How each family writes a call, with {0} for its name and {1} for its arguments; and an argument, with {0} for its
// key, {1} for its value and {2} for whether that is a string.
struct Writing {
  const char* parser;
  const char* before;
  const char* call;
  const char* argument;
  const char* after;
};

constexpr const char* kDsmlCall = "<｜DSML｜invoke name=\"{0}\">\n{1}</｜DSML｜invoke>\n";
constexpr const char* kDsmlArgument = "<｜DSML｜parameter name=\"{0}\" string=\"{2}\">{1}</｜DSML｜parameter>\n";
constexpr Writing kWritings[] = {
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
};

AnswerParser::Options options_for(const char* parser, ReasoningStart start = ReasoningStart::kOver, bool trims = true) {
  return test::parser_options(*choose_markup(nullptr, nullptr, "none", parser).calls, start, trims);
}

std::string write_calls(const Writing& writing, const std::vector<Arguments>& calls) {
  std::string text = writing.before;
  for (const Arguments& call : calls) {
    std::string arguments = writing.argument == nullptr ? call.dump(1) : "";
    for (const auto& [key, value] : call.items()) {
      if (writing.argument == nullptr) break;
      arguments += fmt::format(fmt::runtime(writing.argument), key,
                               value.is_string() ? value.get<std::string>() : value.dump(), value.is_string());
    }
    text += fmt::format(fmt::runtime(writing.call), "edit", arguments);
  }
  return text + writing.after;
}

std::string awkward_text(std::mt19937& random) {
  constexpr const char* kPieces[] = {"a",
                                     "7",
                                     " ",
                                     "\n",
                                     "\n\n",
                                     "\t",
                                     "\"",
                                     "\\",
                                     "\\n",
                                     "<",
                                     ">",
                                     "</",
                                     "{",
                                     "}",
                                     "[",
                                     "é",
                                     "語",
                                     "😀",
                                     "｜",
                                     "\x01",
                                     "null",
                                     "<think>",
                                     "</parameter>x",
                                     "</arg_value>x",
                                     "</｜DSML｜parameter>x",
                                     "</tool_call>",
                                     "<b a=\"1\">"};
  std::string text;
  for (size_t count = random() % 9; count > 0; --count) text += kPieces[random() % std::size(kPieces)];
  return text;
}

Arguments random_arguments(std::mt19937& random) {
  const Arguments all{{"text", awkward_text(random)},
                      {"line", -static_cast<int>(random() % 1000)},
                      {"force", random() % 2 == 0},
                      {"tags", {awkward_text(random), 1.5, nullptr}},
                      {"range", {{"to", awkward_text(random)}}},
                      {"note", random() % 2 == 0 ? Arguments() : Arguments("n" + awkward_text(random))},
                      {"mode", "2"}};
  Arguments some = Arguments::object();
  for (const auto& [key, value] : all.items()) {
    if (random() % 2 == 0) some[key] = value;
  }
  return some;
}

std::vector<size_t> every_byte(std::string_view text) {
  std::vector<size_t> cuts(text.size());
  std::iota(cuts.begin(), cuts.end(), 0);
  return cuts;
}

TEST(AnswerParser, ReadsEveryMarkupAlikeWhereverItIsCut) {
  std::mt19937 random(5);
  for (const Writing& writing : kWritings) {
    const auto options = options_for(writing.parser, ReasoningStart::kMayOpen);
    for (int round = 0; round < 12; ++round) {
      std::vector<Arguments> calls(1 + random() % 3);
      for (Arguments& call : calls) call = random_arguments(random);
      const std::string reasoning = "R" + awkward_text(random) + "語";
      const std::string content = "é" + awkward_text(random) + ".";
      const std::string text =
          fmt::format("\n<think>\n{}\n</think>\n\n{}{}", reasoning, content, write_calls(writing, calls));
      SCOPED_TRACE(text);

      const Answer whole = parse_answer(options, text);
      ASSERT_EQ(whole.size(), 2 + calls.size());
      EXPECT_EQ(whole[0], (AnswerPart{AnswerPart::kReasoning, reasoning}));
      EXPECT_EQ(whole[1], (AnswerPart{AnswerPart::kText, content}));
      for (size_t i = 0; i < calls.size(); ++i) {
        ASSERT_TRUE(whole[2 + i].state == AnswerPart::kComplete && whole[2 + i].name == "edit");
        EXPECT_EQ(Arguments::parse(whole[2 + i].text), calls[i]);
      }
      ASSERT_EQ(parse_answer(options, text, every_byte(text)), whole);
      for (const size_t cut : every_byte(text)) ASSERT_EQ(parse_answer(options, text, {&cut, 1}), whole) << cut;
    }
  }
}

TEST(AnswerParser, ACallThatIsCutOffComesBackAsText) {
  for (const Writing& writing : kWritings) {
    const auto options = options_for(writing.parser);
    const std::string text = "Hi" + write_calls(writing, {{{"text", "a\n\"b\""}, {"line", 3}}});
    const std::string_view close = options.calls->call_close;
    const std::string_view last_marker = close.substr(0, close.rfind('>') + 1);
    for (size_t end = 2; end < text.rfind(last_marker) + last_marker.size(); ++end) {
      const std::string start = text.substr(0, end);
      const Answer answer = parse_answer(options, start);
      std::string content;
      for (const AnswerPart& part : answer) {
        if (part.kind == AnswerPart::kText) content += part.text;
        ASSERT_TRUE(part.kind == AnswerPart::kText ||
                    (part.state == AnswerPart::kBroken && !Arguments::accept(part.text)))
            << start;
      }
      ASSERT_EQ(content, start);
      ASSERT_EQ(parse_answer(options, start, every_byte(start)), answer) << start;
    }
  }
}

TEST(AnswerParser, BrokenMarkupIsTextAndLaterCallsStillCount) {
  const std::string prose =
      "Use <tool_call> tags.\n<tool_call>\n{\"name\": \"edit\", \"arguments\": {line: 1}}\n</tool_call>";
  const Answer answer =
      parse_answer(options_for("qwen25"), prose + "\n<tool_call>{\"name\":\"go\",\"arguments\":{}}</tool_call>\n\nBye");
  ASSERT_EQ(answer.size(), 5);
  EXPECT_EQ(answer[0].text + answer[2].text, prose);
  EXPECT_EQ(answer[1].state, AnswerPart::kBroken);
  EXPECT_EQ(answer[3], (AnswerPart{AnswerPart::kCall, "{}", "go", AnswerPart::kComplete}));
  EXPECT_EQ(answer[4].text, "Bye");
}

TEST(AnswerParser, StringsStreamBeforeTheyEnd) {
  AnswerParser parser(options_for("minimax-m2"));
  parser.push("<minimax:tool_call><invoke name=\"edit\"><parameter name=\"note\">one\ntw");
  EXPECT_EQ(parser.answer().back().text, R"({"note": "one\ntw)");
}

TEST(AnswerParser, ValuesTakeTheirTypeFromTheSchema) {
  const auto typed = [](const char* key, const char* value) {
    const std::string call =
        fmt::format("<tool_call>edit\n<arg_key>{}</arg_key><arg_value>{}</arg_value></tool_call>", key, value);
    return Arguments::parse(parse_answer(options_for("glm45"), call).at(0).text)[key];
  };
  EXPECT_EQ(typed("text", "[1]"), "[1]");
  EXPECT_EQ(typed("line", " 12\n"), 12);
  EXPECT_EQ(typed("line", "twelve"), "twelve");
  EXPECT_EQ(typed("force", "True"), true);
  EXPECT_EQ(typed("note", "None"), "None");
  EXPECT_EQ(typed("note", "5"), "5");
  EXPECT_EQ(typed("mode", " 1 "), "1");
  EXPECT_EQ(typed("unknown", "{\"a\": 1}"), (Arguments{{"a", 1}}));
  EXPECT_EQ(typed("unknown", "007"), "007");

  const Answer declared = parse_answer(options_for("deepseekv4"),
                                       write_calls(kWritings[0], {{{"line", "4"}, {"text", 5}, {"other", "6"}}}));
  EXPECT_EQ(declared.at(0).text, R"({"line": 4, "text": "5", "other": "6"})");
}

TEST(AnswerParser, ReasoningStartsWhereThePromptLeftOff) {
  const auto parse = [](std::string_view prompt, bool trims, std::string_view text) {
    return parse_answer(options_for("deepseekv4", reasoning_start(prompt, ReasoningMarkup{}), trims), text);
  };
  const auto both = [](const char* reasoning, const char* text) {
    return Answer{{AnswerPart::kReasoning, reasoning}, {AnswerPart::kText, text}};
  };
  EXPECT_EQ(parse("ai\n<think>\n", true, "a\n</think>\n\nb\n"), both("a", "b\n"));
  EXPECT_EQ(parse("<think>", false, "a\n</think>\nb"), both("a\n", "\nb"));
  EXPECT_EQ(parse("<think>", true, "<think>a</think>b"), both("a", "b"));
  EXPECT_EQ(parse("<think>", true, "cut off </thi"), (Answer{{AnswerPart::kReasoning, "cut off </thi"}}));
  EXPECT_EQ(parse("</think>", true, "</think>Write <think>."), (Answer{{AnswerPart::kText, "Write <think>."}}));
  EXPECT_EQ(parse("assistant\n", true, "<b>"), (Answer{{AnswerPart::kText, "<b>"}}));
}

}  // namespace
}  // namespace tandem
