#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "chat/call_writings.h"
#include "chat/templates/conversation.h"

namespace tandem::test {
namespace {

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
          fmt::format("\n<think>\n{}\n</think>\n\n{}{}", reasoning, content, written(writing, calls, 1));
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
      for (size_t cut = round; cut < text.size(); cut += 37)
        ASSERT_EQ(parse_answer(options, text, {&cut, 1}), whole) << cut;
    }
  }
}

TEST(AnswerParser, WritesCallsAsEachFamilyDoes) {
  const Arguments first{{"text", "a"}};
  const Arguments second{{"line", 3}};
  Arguments calls;
  for (const Arguments& each : {first, second})
    calls.push_back({{"function", {{"name", "edit"}, {"arguments", each.dump()}}}});
  EXPECT_EQ(write_calls(*options_for("granite").calls, calls),
            R"(<tool_call>[{"name": "edit", "arguments": {"text": "a"}}, {"name": "edit", "arguments": {"line": 3}}])");
  for (const char* parser : {"deepseekv4", "minimax-m2", "glm45", "qwen3_coder"}) {
    const Writing& writing = *std::ranges::find(kWritings, std::string_view(parser), &Writing::parser);
    const CallMarkup& markup = *options_for(parser).calls;
    EXPECT_EQ(std::string(markup.lead) + write_calls(markup, calls), written(writing, {first, second}));
  }
}

TEST(AnswerParser, FindsGranitesMarkupThoughItsTemplateWritesNoCalls) {
  struct Format : ChatFormat {
    [[nodiscard]] std::string write(Conversation conversation) const override {
      return "Answer with <|tool_call|> and a list. " + conversation.tools.dump();
    }
    [[nodiscard]] std::string_view part_separator() const override { return ""; }
    [[nodiscard]] const FormatTraits& traits(bool /*with_tools*/) const override { return usual; }
    FormatTraits usual;
  } format;
  const Markup markup = choose_markup(&format, nullptr, "auto", "auto");
  ASSERT_NE(markup.calls, nullptr);
  EXPECT_EQ(markup.calls->names, "granite");
}

TEST(AnswerParser, ACallThatIsCutOffComesBackAsText) {
  for (const Writing& writing : kWritings) {
    const auto options = options_for(writing.parser);
    // Its value quotes a whole call, which must not count either.
    const std::string text =
        "Hi" + written(writing, {{{"line", 3}, {"text", "a\n\"b\"" + written(writing, {{{"line", 4}}}) + "c"}}});
    const std::string_view close = options.calls->call_close;
    const size_t first_tag = close.find('<');
    const std::string_view closer =
        first_tag == std::string_view::npos ? "]" : close.substr(first_tag, close.find('>') + 1 - first_tag);
    const size_t complete = writing.argument == nullptr ? text.rfind('}') + 1 : text.rfind(closer) + closer.size();
    for (size_t end = 2; end < complete; ++end) {
      const std::string start = text.substr(0, end);
      const Answer answer = parse_answer(options, start, {}, /*ends_turn=*/false);
      std::string content;
      for (const AnswerPart& part : answer) {
        if (part.kind == AnswerPart::kText) content += part.text;
        ASSERT_TRUE(part.kind == AnswerPart::kText ||
                    (part.state == AnswerPart::kBroken && !Arguments::accept(part.text)))
            << start;
      }
      ASSERT_EQ(content, start);
      if (end % 7 == 0) {
        ASSERT_EQ(parse_answer(options, start, every_byte(start), false), answer) << start;
      }
    }
    EXPECT_EQ(parse_answer(options, text + "\nAnd th", {}, false).at(1).state, AnswerPart::kComplete) << text;
  }
}

TEST(AnswerParser, LongValuesStreamBeforeTheyEnd) {
  const std::string page = "<p>if a < b:</p>\n<param name=\"x\">The <tool_call> tag, and more after it</param> (tw";
  for (const Writing& writing : kWritings) {
    const std::string text = written(writing, {{{"text", page + "@"}}});
    AnswerParser parser(options_for(writing.parser));
    parser.push(text.substr(0, text.find('@')));
    ASSERT_EQ(parser.answer().size(), 1) << text;
    EXPECT_EQ(Arguments::parse(parser.answer().back().text + "\"}"), (Arguments{{"text", page}}));
  }
}

TEST(AnswerParser, ReasoningStreamsOnAfterADraft) {
  for (const Writing& writing : kWritings) {
    const std::string text = "Try" + written(writing, {{{"line", 1}}}) + " Or not.";
    AnswerParser parser(options_for(writing.parser, ReasoningStart::kInside));
    parser.push(text);
    EXPECT_EQ(parser.answer(), (Answer{{AnswerPart::kReasoning, text}}));
  }
}

TEST(AnswerParser, RootSchemasGiveTypes) {
  for (const std::string root : {R"("oneOf": [{"properties": {"box": {"type": "integer"}}}, ZIP])", R"("anyOf": [ZIP])",
                                 R"("properties": {"zip": {}}, "allOf": [{"anyOf": [ZIP]}])",
                                 R"("$ref": "#/$defs/A", "$defs": {"A": {"allOf": [{"$ref": "#"}, ZIP]}})",
                                 R"("if": {}, "then": ZIP)", R"("additionalProperties": {"type": "string"})",
                                 R"("properties": {"zip": {"allOf": [{"type": "string"}, {"minLength": 5}]}})"}) {
    std::string schema = root;
    if (const size_t zip = schema.find("ZIP"); zip != std::string::npos)
      schema.replace(zip, 3, R"({"properties": {"zip": {"type": "string"}}})");
    const ToolTypes types(Arguments::parse(R"([{"function": {"name": "send", "parameters": {)" + schema + "}}}]"));
    EXPECT_EQ(types.of("send", "zip").to_json("10115"), "\"10115\"") << root;
  }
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
  EXPECT_EQ(typed("tags", "['a', None]"), (Arguments{"a", nullptr}));
  EXPECT_EQ(typed("mode", " 1 "), "1");
  EXPECT_EQ(typed("unknown", "{\"a\": 1}"), (Arguments{{"a", 1}}));
  EXPECT_EQ(typed("unknown", "007"), "007");

  const Answer declared =
      parse_answer(options_for("deepseekv4"), written(kWritings[0], {{{"line", "4"}, {"text", 5}, {"other", "6"}}}));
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
}  // namespace tandem::test
