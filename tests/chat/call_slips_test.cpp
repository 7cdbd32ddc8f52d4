// Calls that a model meant but wrote badly, and markup that it did not mean as a call.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <tuple>
#include <utility>

#include "chat/call_writings.h"

namespace tandem::test {
namespace {

// What a client gets.
struct Reply {
  std::vector<std::string> calls;  // each a name and compact JSON
  std::string text;
  std::string reasoning;

  bool operator==(const Reply&) const = default;
};

void PrintTo(const Reply& reply, std::ostream* out) {
  *out << testing::PrintToString(reply.calls) << " text '" << reply.text << "' reasoning '" << reply.reasoning << "'";
}

std::string edit(const Arguments& arguments) { return "edit" + arguments.dump(); }

// It also checks that a stream gives the same.
Reply reply_to(const AnswerParser::Options& options, const std::string& output, bool ends_turn = true) {
  const Answer answer = parse_answer(options, output, {}, ends_turn);
  EXPECT_EQ(parse_answer(options, output, every_byte(output), ends_turn), answer) << output;
  Reply reply;
  for (const AnswerPart& part : answer) {
    if (part.kind == AnswerPart::kText) reply.text += part.text;
    if (part.kind == AnswerPart::kReasoning) reply.reasoning += part.text;
    if (part.state == AnswerPart::kComplete) reply.calls.push_back(part.name + Arguments::parse(part.text).dump());
  }
  return reply;
}

Reply reply_to(const char* parser, const std::string& output) { return reply_to(options_for(parser), output); }

std::string from_first_tag(const std::string& text) { return text.substr(text.find('<')); }

const std::vector<Arguments>& two_calls() {
  static const std::vector<Arguments> kCalls{{{"text", "Emma"}, {"line", 3}}, {{"line", 4}, {"text", "Kim"}}};
  return kCalls;
}

// Each replaces some of a well-formed output, in every markup that has it.
constexpr std::pair<const char*, const char*> kSlips[] = {
    // Blocks.
    {"<｜DSML｜tool_calls>", ""},
    {"<｜DSML｜tool_calls>", "<｜DSML｜toolcalls>"},
    {"<｜DSML｜tool_calls>", "<｜DSML｜tool>"},
    {"<｜DSML｜function_calls>", ""},
    {"tool_calls>", "function_calls>"},
    {"function_calls>", " calls>"},
    {"</｜DSML｜tool_calls>", ""},
    {"<minimax:tool_call>", ""},
    {"</minimax:tool_call>", ""},
    {"minimax:tool_call>", "tool_call>"},
    {"<｜tool▁calls▁begin｜>", ""},
    {"<｜tool▁calls▁end｜>", ""},
    {"<|tool_calls_section_begin|>", ""},
    {"<|tool_calls_section_begin|>", "<|tool_calls_section_begin|> now "},
    {"<|tool_calls_section_end|>", ""},
    {"tool_calls_section", "tool_call_section"},
    {"\n<tool_call>", "\n"},
    {"<tool_call>[", "["},
    {"<tool_call>", "<|tool_call|> "},
    {"<tool_call>", "<tool_cal>"},
    {"</tool_call>", ""},
    {"</tool_call>", "</toolcall >"},
    {"}]", "}"},
    {"}]", "}]</tool_call>"},
    // Calls.
    {"</｜DSML｜invoke>", ""},
    {"</｜DSML｜invoke>", "</invoke>"},
    {"</｜DSML｜invoke>", "</｜DSML｜inv>"},
    {"</invoke>", ""},
    {"</invoke>", "</edit>"},
    {"</function>", ""},
    {"</function>", "</function"},
    {"</function>\n</tool_call>", ""},
    {"<｜tool▁call▁begin｜>", ""},
    {"<｜tool▁call▁end｜>", ""},
    {"<｜tool▁sep｜>{", " {"},
    {"function<｜tool▁sep｜>edit\n```json", "edit<｜tool▁sep｜>\n```json"},
    {"<|tool_call_begin|>", ""},
    {"<|tool_call_end|>", ""},
    {"<|tool_call_argument_begin|>", ""},
    {"functions.edit:12", " edit "},
    {"functions.edit:12", "functions.edit.1"},
    {"name=\"edit\"", "name='edit'"},
    {"name=\"edit\"", "name = edit "},
    {"name=\"edit\"", "name=\"functions.edit"},
    {"<function=edit>", "<function name=\"edit\">"},
    {"<function=edit>", "<function=\"edit\">"},
    {"<function=edit>", "<function=edit"},
    {"<function=edit>", "<funtion=edit>"},
    {"｜DSML｜", "|DSML|"},
    {"｜DSML｜", "｜DSML｜ "},
    // Values.
    {"</｜DSML｜parameter>", ""},
    {"</｜DSML｜parameter>", "</parameter>"},
    {"</｜DSML｜parameter>", "</｜DSML｜parameter"},
    {"</｜DSML｜parameter>", "</｜DSML｜>"},
    {"</｜DSML｜parameter>\n</｜DSML｜invoke>", ""},
    {" string=\"true\"", ""},
    {" string=\"false\"", ""},
    {"name=\"text\" string=\"true\"", "string='true'  name='text'"},
    {"Emma</parameter>", "Emma"},
    {"Kim</parameter>", "Kim"},
    {"\n</parameter>", ""},
    {"</parameter>", "</parameter/>"},
    {"</parameter>", "</param>"},
    {"</parameter>", "</ parameter >"},
    {"</parameter>", "<parameter>"},
    {"</parameter>", "</parameter>,"},
    {"Emma</parameter>", "Emma</text>"},
    {"<parameter=text>", "<parameter name=\"text\">"},
    {"<parameter name=\"text\">", "<parameter=text>"},
    {"<parameter name=", "<parameter key="},
    {"</arg_value>", ""},
    {"</arg_value>", "</arg_key>"},
    {"</arg_key>", ""},
    {"<arg_value>", ""},
    {"\n<arg_key>", "\n"},
    // JSON.
    {"\"arguments\"", "\"parameters\""},
    {"\"text\":\"Emma\"", "'text': 'Emma'"},
    {"3}", "3,}"},
    {"3}", "3}}"},
    {"3}<", "3<"},
    {"3}\n```", "3\n```"},
    {"3}}\n", "3}\n"},
    {",\"line\":3}}", "}, \"line\": 3}"},
    {R"({"text":"Emma","line":3})", R"("{\"text\": \"Emma\", \"line\": 3}")"},
    {R"({"text":"Emma","line":3})", R"({"input": {"text": "Emma", "line": 3}})"},
    {R"("arguments": {"text":"Emma","line":3})", R"("text": "Emma", "line": 3)"},
    {R"("name": "edit", "arguments": {"text":"Emma","line":3})",
     R"("arguments": {"text":"Emma","line":3}, "name": "edit")"},
    {R"("name": "edit", "arguments": {"text":"Emma","line":3})",
     R"("type": "function", "function": {"name": "edit", "arguments": {"text":"Emma","line":3}})"},
};

TEST(CallSlips, EverySlipLeavesTheCallsAsTheyWereMeant) {
  const Reply meant{{edit(two_calls()[0]), edit(two_calls()[1])}};
  for (const auto& [right, wrong] : kSlips) {
    int tried = 0;
    for (const Writing& writing : kWritings) {
      const std::string text = written(writing, two_calls());
      const std::string_view old = right;
      std::string everywhere = text;
      std::vector<std::string> outputs;
      for (size_t at = text.rfind(old); at != std::string::npos;
           at = at == 0 ? std::string::npos : text.rfind(old, at - 1)) {
        outputs.push_back(std::string(text).replace(at, old.size(), wrong));
        everywhere.replace(at, old.size(), wrong);
      }
      if (outputs.size() > 1) outputs.push_back(everywhere);
      for (const std::string& output : outputs) {
        EXPECT_EQ(reply_to(writing.parser, output), meant) << output;
        ++tried;
      }
    }
    EXPECT_GT(tried, 0) << right;
  }
}

TEST(CallSlips, OtherFormsOfACall) {
  const std::string emma = edit({{"text", "Emma"}});
  const std::tuple<const char*, std::string, std::string> cases[] = {
      {"deepseekv4", "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"save\" />\n</｜DSML｜tool_calls>", "save{}"},
      {"minimax-m2", "<minimax:tool_call><invoke name=\"save\"/></minimax:tool_call>", "save{}"},
      {"qwen3_coder", "<tool_call>\n<function=save/>\n</tool_call>", "save{}"},
      {"qwen3_coder", "<tool_call>\n<function=save>\n", "save{}"},
      {"glm45", "<tool_call>save", "save{}"},
      {"kimi_k2", "<|tool_call_begin|>functions.save:0<|tool_call_argument_begin|><|tool_call_end|>", "save{}"},
      {"hermes", R"(<tool_call>{"name": "save"}</tool_call>)", "save{}"},
      {"hermes", R"(<tool_call>{"name": "save", "arguments": null}</tool_call>)", "save{}"},
      {"hermes", R"(<tool_call>{"name": "save", "arguments": {"arguments": {}}}</tool_call>)", "save{}"},
      {"deepseekv32", "<｜DSML｜invoke name=\"edit\">\n{\"text\": \"Emma\"}\n</｜DSML｜invoke>", emma},
      {"minimax-m2", "<invoke name=\"edit\">```json\n{\"text\": \"Emma\"}\n```</invoke>", emma},
      {"glm45", "<tool_call>edit\n{\"text\": \"Emma\"}\n</tool_call>", emma},
      {"glm45", R"(<tool_call>{"name": "edit", "arguments": {"text": "Emma"}}</tool_call>)", emma},
      {"qwen3_coder", R"(<tool_call>{"name": "edit", "arguments": {"text": "Emma"}}</tool_call>)", emma},
      {"qwen3_coder", "<function=edit>\n<parameter=text>\nEmma\n</function>\n</tool_call>", emma},
      {"qwen3_coder", "<function=edit>\n<parameter=text>\nEmma\n<parameter=line>\n3\n</parameter>\n</function>",
       edit(two_calls()[0])},
      {"qwen3_coder", "<function=edit>\n<parameter=text>\nEmma\n</parameter>\n</function>\n<tool_call>", emma},
      {"hermes", "<tool_call>\n<function=edit>\n<parameter=text>\nEmma\n</parameter>\n</function>\n</tool_call>", emma},
      {"hermes", "<tool_call>\n```json\n{\"name\": \"edit\", \"arguments\": {\"text\": \"Emma\"}}\n```\n</tool_call>",
       emma},
      {"hermes", "<tool_call>{'name': 'edit', 'arguments': {'text': 'it\\'s \"a\"\nb', 'force': True}}</tool_call>",
       edit({{"text", "it's \"a\"\nb"}, {"force", true}})},
      {"granite", R"(<|tool_call|>{"name": "edit", "arguments": {"text": "Emma"}})", emma},
      {"granite", R"(<tool_call>[{"name": "other", "arguments": {"input": {"a": 1}}}])", R"(other{"input":{"a":1}})"},
  };
  for (const auto& [parser, output, call] : cases) EXPECT_EQ(reply_to(parser, output), (Reply{{call}})) << output;
}

TEST(CallSlips, OnlyALoneWrapperIsUnwrapped) {
  const Arguments inner{{"text", std::string(80, 'a')}};
  for (const Writing& writing : kWritings) {
    const auto calls = [&](const Arguments& given) {
      return reply_to(writing.parser, written(writing, {given})).calls.at(0);
    };
    EXPECT_EQ(calls({{"arguments", inner}}), edit(inner));
    EXPECT_EQ(calls({{"input", inner.dump()}}), edit(inner));
    for (const Arguments& kept : {Arguments{{"input", inner}, {"line", 1}}, {{"range", inner}}, {{"input", "words"}}})
      EXPECT_EQ(calls(kept), edit(kept));
  }
}

TEST(CallSlips, ABrokenCallDoesNotSpoilTheNext) {
  for (const Writing& writing : kWritings) {
    std::string output = from_first_tag(written(writing, {{{"line", 7}}, two_calls()[0]}));
    if (writing.argument == nullptr) {
      output.replace(output.find(":7"), 2, " oops");
    } else {
      output.insert(output.find('<', output.find("edit")), " oops ");
    }
    EXPECT_EQ(reply_to(writing.parser, output), (Reply{{edit(two_calls()[0])}})) << output;
    // With no good call beside it, it is text.
    output.replace(output.rfind("edit"), 4, "e d");
    EXPECT_EQ(reply_to(writing.parser, output), (Reply{{}, output}));
  }
  const std::string unclosed_string = R"(<tool_call>{"name": "edit", "arguments": {"text": "a}}</tool_call>)";
  EXPECT_EQ(reply_to("hermes", unclosed_string + R"(<tool_call>{"name": "save"}</tool_call>)"), (Reply{{"save{}"}}));
}

TEST(CallSlips, AWellFormedValueStaysWhole) {
  for (const Writing& writing : kWritings) {
    const std::string call = written(writing, {{{"line", 1}, {"force", true}}});
    const CallMarkup& markup = *options_for(writing.parser).calls;
    const auto key = [&](const char* name) { return fmt::format("{}{}{}", markup.key_open, name, markup.key_close); };
    const std::string closers = fmt::format("{}\n{}{}", markup.value_close, markup.call_close, markup.block_close);
    for (const std::string& quoted :
         {call, call + call, key("unknown"), key("text"), key("line"), closers,
          key("force") + "1" + std::string(markup.value_close),
          std::string(markup.value_close) + " then " + key("unknown"), call + " or " + key("unknown"),
          call.substr(0, call.find("edit") + 4) + std::string(markup.name_close), std::string("</text>")}) {
      for (const std::string& value : {"See " + quoted + " here.", "See\n" + quoted}) {
        const std::vector<Arguments> calls{{{"text", value}, {"line", 2}}, {{"line", 3}, {"text", value}}};
        const std::string output = written(writing, calls);
        EXPECT_EQ(reply_to(writing.parser, output + "\nDone."), (Reply{{edit(calls[0]), edit(calls[1])}, "Done."}))
            << output;
      }
    }
  }
}

TEST(CallSlips, TextAfterACallMayMentionItsTags) {
  for (const Writing& writing : kWritings) {
    const CallMarkup& markup = *options_for(writing.parser).calls;
    const std::string pair = fmt::format("{}force{} and {}", markup.key_open, markup.key_close, markup.value_close);
    const std::string closers = fmt::format("{}{}{}", markup.value_close, markup.call_close, markup.block_close);
    for (const std::string& tags : {std::string(markup.value_close), pair, closers, "`" + closers + "`"}) {
      const std::string text = "I used " + tags + " there.";
      const std::string call = written(writing, {two_calls()[0]});
      const std::string made = edit(two_calls()[0]);
      EXPECT_EQ(reply_to(writing.parser, call + "\n" + text), (Reply{{made}, text}));
      EXPECT_EQ(reply_to(writing.parser, call + "\n" + text + call), (Reply{{made, made}, text}));
    }
  }
}

TEST(CallSlips, QuotedMarkupIsTextAndARealCallStillFollows) {
  for (const Writing& writing : kWritings) {
    const std::string call = from_first_tag(written(writing, {{{"line", 1}}}));
    const std::string opener(options_for(writing.parser).calls->trigger());
    const std::string unfinished = call.substr(0, call.rfind('1'));
    for (const std::string& text :
         {"Write `" + call + "` or `` " + call + " `` for that.", "So:\n```xml\n" + call + "\n```",
          "~~~\n" + call + "\n~~~", "So: ````\n```\n" + call + "\n```\n````", "Write \"" + call + "\" for that.",
          "It starts with " + opener + " and ends with </tool_call>.", "So:\n```\n" + unfinished + "\n```\nYes.",
          std::string("A stray ` is harmless."), std::string("```\nSo is an open fence.")}) {
      EXPECT_EQ(reply_to(writing.parser, text), (Reply{{}, text}));
      const Arguments real{{"text", "```\ncode\n```\n"}};
      Reply reply = reply_to(writing.parser, text + "\n" + from_first_tag(written(writing, {real})));
      if (reply.text.ends_with('\n')) reply.text.pop_back();
      EXPECT_EQ(reply, (Reply{{edit(real)}, text})) << writing.parser;
    }
  }
}

TEST(CallSlips, MarkupThatIsNotClearlyACallIsText) {
  const std::pair<const char*, const char*> cases[] = {
      {"qwen3_coder", "<function=unknown>\n<parameter=a>\n1\n</parameter>\n</function>"},
      {"qwen3_coder", "I could write <function=save></function> but will not."},
      {"qwen3_coder", "<function=edit> is its opening tag."},
      {"qwen3_coder", "<tool_call>\n<function=edit>\n<parameter=text>\nhalf a val"},
      {"deepseekv4", "<｜DSML｜invoke name=\"unknown\">\n</｜DSML｜invoke>"},
      {"minimax-m2", "<invoke name=\"unknown\"/>"},
      {"minimax-m2",
       R"(<invoke name="edit"><parameter name="text">a</parameter><parameter id="line">1</parameter></invoke>)"},
      {"kimi_k2", "<|tool_call_begin|>functions.unknown:0<|tool_call_argument_begin|>{}<|tool_call_end|>"},
      {"glm45", "Calls go between <tool_call> and </tool_call>"},
      {"glm45", "edit the file, then\nsave"},
      {"hermes", R"({"name": "edit", "arguments": {"line": 1}})"},
      {"hermes", R"(<tool_call>{"name": "edit", "arguments": {"line": 1})"},
      {"granite", R"([{"name": "edit", "description": "Edits."}])"},
      {"granite", "For example:\n[{\"name\": \"save\", \"arguments\": {}}]"},
  };
  for (const auto& [parser, text] : cases) EXPECT_EQ(reply_to(parser, text), (Reply{{}, text}));
}

TEST(CallSlips, ACallInOpenReasoningCountsOnlyIfItEndsTheTurn) {
  for (const Writing& writing : kWritings) {
    auto options = options_for(writing.parser, ReasoningStart::kInside, /*trims=*/false);
    const std::string draft = "Hm." + written(writing, {{{"line", 1}}}) + " No.";
    const std::string thought = draft + written(writing, two_calls());
    EXPECT_EQ(reply_to(options, thought), (Reply{{edit(two_calls()[0]), edit(two_calls()[1])}, "", draft}));
    EXPECT_EQ(reply_to(options, thought, /*ends_turn=*/false), (Reply{{}, "", thought}));
    EXPECT_EQ(reply_to(options, thought + "\n</think>Hi"), (Reply{{}, "Hi", thought + "\n"}));
    options.reasoning.reset();
    EXPECT_EQ(reply_to(options, thought + "</think>Hi"), (Reply{{}, thought + "</think>Hi"}));
  }
}

TEST(CallSlips, NothingIsMendedUnderAGrammar) {
  auto options = options_for("qwen3_coder");
  options.constrained = true;
  const std::string bare = "<function=save>\n</function>\n`";
  EXPECT_EQ(reply_to(options, bare + "<tool_call>\n<function=edit>\n<parameter=text>\na\n<parameter=line>\n</"
                                     "parameter>\n</function>\n</tool_call>"),
            (Reply{{edit({{"text", "a\n<parameter=line>"}})}, bare}));
}

TEST(CallSlips, AGrammarMayWriteTaggedValuesInAMarkupOfJson) {
  auto options = options_for("hermes");
  options.constrained = true;
  EXPECT_EQ(
      reply_to(options, "<tool_call>\n<function=edit>\n<parameter=text>\na\n</parameter>\n</function>\n</tool_call>"),
      (Reply{{edit({{"text", "a"}})}}));
}

TEST(CallSlips, DamagedOutputsReadAlikeHoweverTheyAreCut) {
  constexpr const char* kDamage[] = {"",         "",  "`", "\n```\n", "\n", " so ", "\"",
                                     "</think>", "<", "}", "[",       ",",  "edit"};
  std::mt19937 random(14);
  for (int round = 0; round < 1500; ++round) {
    const Writing& writing = kWritings[round % std::size(kWritings)];
    std::string output = written(writing, {{{"text", std::string(random() % 60, 'a')}, {"line", 3}}, two_calls()[1]});
    for (size_t count = 1 + random() % 4; count > 0; --count) {
      // Mostly at the start of a tag.
      const auto place = [&] {
        const size_t position = random() % output.size();
        return random() % 4 == 0 ? position : std::min(output.find('<', position), output.size() - 1);
      };
      const size_t at = place();
      const std::string added =
          random() % 3 == 0 ? output.substr(place(), random() % 60) : kDamage[random() % std::size(kDamage)];
      output.replace(at, random() % 2 * (random() % 25), added);
    }
    auto options = options_for(writing.parser, static_cast<ReasoningStart>(random() % 3), random() % 2 == 0);
    options.constrained = random() % 8 == 0;
    const bool ends_turn = random() % 4 != 0;
    const Answer whole = parse_answer(options, output, {}, ends_turn);

    AnswerParser parser(options);
    for (size_t at = 0, size = 0; at < output.size(); at += size) {
      size = 1 + random() % 12;
      parser.push(std::string_view(output).substr(at, size));
      const Answer& so_far = parser.answer();
      ASSERT_LE(so_far.size(), whole.size()) << output;
      for (size_t i = 0; i < so_far.size(); ++i) {
        const bool grows = i + 1 == so_far.size() && so_far[i].state == AnswerPart::kOpen;
        ASSERT_TRUE(grows ? whole[i].text.starts_with(so_far[i].text) && whole[i].name == so_far[i].name
                          : whole[i] == so_far[i])
            << output;
      }
    }
    parser.finish(ends_turn);
    ASSERT_EQ(parser.answer(), whole) << output;
    for (const AnswerPart& part : whole) {
      if (part.kind != AnswerPart::kCall) continue;
      ASSERT_NE(part.state, AnswerPart::kOpen) << output;
      ASSERT_EQ(Arguments::accept(part.text), part.state == AnswerPart::kComplete) << output;
    }
  }
}

// Read twice for each call, this output would take minutes.
TEST(CallSlips, ManyMissingClosersTakeLinearTime) {
  constexpr size_t kCalls = 3000;
  std::string output;
  for (size_t i = 0; i < kCalls; ++i) output += "<tool_call><function=edit><parameter=text>a</function></tool_call>";
  const Answer answer = parse_answer(options_for("qwen3_coder"), output);
  EXPECT_EQ(std::ranges::count(answer, R"({"text": "a"})", &AnswerPart::text), kCalls);
}

}  // namespace
}  // namespace tandem::test
