#include "chat/templates/deepseek_v4_format.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "support/data.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

const std::string kBos = "<｜begin▁of▁sentence｜>";

std::string render(const Json& request) {
  return DeepseekV4Format(DeepseekV4Format::Release::kOriginal).render(request);
}

std::string render_text(const std::string& request) { return render(Json::parse(request)); }

std::string refusal(const std::string& request) {
  try {
    return "accepted: " + render_text(request).substr(0, kBos.size());
  } catch (const BadRequest& error) {
    return error.what();
  }
}

TEST(DeepseekV4Format, MatchesTheOfficialPairs) {
  const auto folder = test::outside_data("deepseek-v4-flash/encoding");
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << folder << " is missing";
  for (int pair = 1; pair <= 4; ++pair) {
    Json request = Json::parse(test::read_file(folder / fmt::format("test_input_{}.json", pair)));
    if (request.is_array()) request = Json::object({{"messages", request}});
    request["chat_template_kwargs"]["thinking"] = pair != 4;
    EXPECT_EQ(render(request), test::read_file(folder / fmt::format("test_output_{}.txt", pair))) << "pair " << pair;
  }
}

TEST(DeepseekV4Format, EachReleaseHasItsOwnEffortPrefixes) {
  const auto strings = test::outside_data("deepseek-v4-flash/prompt_strings.json");
  if (!std::filesystem::exists(strings)) GTEST_SKIP() << strings << " is missing";
  const Json prefixes = Json::parse(test::read_file(strings))["reasoning_effort_prefix"];
  Json request = Json::parse(R"({"messages": [{"role": "user", "content": "Q"}]})");
  for (const auto& [folder, name] : {std::pair{"deepseek-v4-flash", "DeepSeek-V4-Flash"},
                                     std::pair{"deepseek-v4-flash-0731", "DeepSeek-V4-Flash-0731"}}) {
    const auto format = load_chat_format(test::outside_data(folder));
    for (const auto& [effort, prefix] : prefixes.at(name).items()) {
      request["reasoning_effort"] = effort;
      request["chat_template_kwargs"]["thinking"] = true;
      EXPECT_EQ(format->render(request), kBos + prefix.get<std::string>() + "<｜User｜>Q<｜Assistant｜><think>");
      request["chat_template_kwargs"]["thinking"] = false;
      EXPECT_EQ(format->render(request), kBos + "<｜User｜>Q<｜Assistant｜></think>");
    }
  }
}

TEST(DeepseekV4Format, WritesCallsAndOrdersTheirResults) {
  EXPECT_EQ(render_text(R"({"messages": [
      {"role": "user", "content": "Q"},
      {"role": "assistant", "content": null, "tool_calls": [
        {"id": "x", "function": {"name": "f", "arguments": "{\"s\": \"<é\\\"\", \"n\": [1.0,{\"é\":null}]}"}},
        {"id": "y", "function": {"name": "g", "arguments": "{}"}}]},
      {"role": "tool", "tool_call_id": "y", "content": "Y"},
      {"role": "user", "content": "U"},
      {"role": "tool", "tool_call_id": "x", "content": "X"}]})"),
            kBos + R"(<｜User｜>Q<｜Assistant｜></think>

<｜DSML｜tool_calls>
<｜DSML｜invoke name="f">
<｜DSML｜parameter name="s" string="true"><é"</｜DSML｜parameter>
<｜DSML｜parameter name="n" string="false">[1.0, {"é": null}]</｜DSML｜parameter>
</｜DSML｜invoke>
<｜DSML｜invoke name="g">

</｜DSML｜invoke>
</｜DSML｜tool_calls><｜end▁of▁sentence｜><｜User｜><tool_result>X</tool_result>

U

<tool_result>Y</tool_result><｜Assistant｜></think>)");
}

TEST(DeepseekV4Format, PutsTheResponseSchemaInASystemMessage) {
  EXPECT_EQ(render_text(R"({"messages": [{"role": "user", "content": "Q"}], "response_format":
                              {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type":"array"}}}})"),
            kBos +
                "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n{\"type\": "
                "\"array\"}<｜User｜>Q<｜Assistant｜></think>");
}

TEST(DeepseekV4Format, KeepsLaterInstructionsInPlaceAndCuesAnAnswer) {
  EXPECT_EQ(render_text(R"({"chat_template_kwargs": {"thinking": true}, "messages": [
      {"role": "developer", "content": "D"}, {"role": "user", "content": "Q"}, {"role": "system", "content": "S"},
      {"role": "assistant", "reasoning_content": "R", "content": "A"}, {"role": "system", "content": "T"}]})"),
            kBos +
                "<｜User｜>D<｜User｜>Q\n\nS<｜Assistant｜><think>R</think>A<｜end▁of▁sentence｜>"
                "<｜User｜>T<｜Assistant｜><think>");
}

TEST(DeepseekV4Format, CanLeaveThePromptOpen) {
  EXPECT_EQ(render_text(R"({"messages": [{"role": "user", "content": "Q"}], "add_generation_prompt": false})"),
            kBos + "<｜User｜>Q");
  EXPECT_EQ(render_text(R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It is "}],
                            "continue_final_message": true})"),
            kBos + "<｜User｜>Q<｜Assistant｜></think>It is ");
}

std::string with_message(const std::string& message) { return R"({"messages": [)" + message + "]}"; }

std::string with_option(const std::string& option) {
  return R"({"messages": [{"role": "user", "content": "Q"}], )" + option + "}";
}

std::string with_arguments(const Json& arguments) {
  return with_message(R"({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": )" +
                      arguments.dump() + "}}]}");
}

std::string repeated(const std::string& text, size_t count) {
  std::string result;
  for (size_t i = 0; i < count; ++i) result += text;
  return result;
}

TEST(Conversation, RefusesMalformedRequests) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"[]", "messages must be a list"},
      {with_message(""), "messages must be a list"},
      {with_message("7"), "messages[0]: a message must be an object"},
      {with_message(R"({"role": "king", "content": ""})"), "'king'"},
      {with_message(R"({"role": "user"})"), "needs content"},
      {with_message(R"({"role": "user", "content": 7})"), "content must be"},
      {with_message(R"({"role": "user", "content": [{"type": "image_url"}]})"), "'image_url'"},
      {with_message(R"({"role": "user", "content": [{"type": "text"}]})"), "'text'"},
      {with_message(R"({"role": "user", "content": "", "task": "sing"})"), "'sing'"},
      {with_message(R"({"role": "assistant", "reasoning_content": 7})"), "reasoning_content must be"},
      {with_message(R"({"role": "assistant", "tool_calls": 7})"), "tool_calls must be"},
      {with_message(R"({"role": "assistant", "tool_calls": [7]})"), "function.name"},
      {with_message(R"({"role": "user", "content": "", "tool_calls": [7]})"), "only an assistant"},
      {with_option(R"("tools": {})"), "tools must be"},
      {with_option(R"("tools": [{"name": "f"}])"), "function.name"},
      {with_option(R"("response_format": {"type": "json_schema"})"), "response_format"},
      {with_option(R"("reasoning_effort": "utmost")"), "'utmost'"},
      {with_option(R"("chat_template_kwargs": [])"), "must be an object"},
      {with_option(R"("chat_template_kwargs": {"thinking": "yes"})"), "thinking must be"},
      {with_option(R"("continue_final_message": true)"), "from the assistant"},
      {with_option(R"("continue_final_message": true, "add_generation_prompt": true)"), "both"},
  };
  for (const auto& [request, problem] : cases)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, problem, refusal(request)) << request;
}

TEST(Conversation, RefusesWhatPassesALimit) {
  const std::string deep = repeated("[", 100'000) + repeated("]", 100'000);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "deep", refusal(with_option(R"("tools": )" + deep)));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "deep", refusal(with_arguments(R"({"a": )" + deep + "}")));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "accepted", refusal(with_arguments(R"({"a": "\")" + deep + R"("})")));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "keys",
                      refusal(with_arguments("{" + repeated(R"("a": 1,)", kMaxChatObjectKeys + 1))));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "values",
                      refusal(with_arguments(R"({"a": [)" + repeated("1,", kMaxChatValues))));
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "1 to 10000",
                      refusal(with_message(repeated("{},", kMaxChatMessages) + "{}")));
}

}  // namespace
}  // namespace tandem
