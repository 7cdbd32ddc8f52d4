#include "chat/templates/deepseek_v32_format.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "support/data.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

std::string render(const char* request) { return DeepseekV32Format().render(Json::parse(request)); }

TEST(DeepseekV32Format, MatchesTheOfficialPair) {
  const auto folder = test::outside_data("deepseek-v3.2");
  if (!std::filesystem::exists(folder)) GTEST_SKIP() << folder << " is missing";
  Json request = Json::parse(test::read_file(folder / "encoding/test_input.json"));
  request["chat_template_kwargs"]["thinking"] = true;
  EXPECT_EQ(load_chat_format(folder)->render(request) + "\n", test::read_file(folder / "encoding/test_output.txt"));
}

TEST(DeepseekV32Format, DropsReasoningBeforeTheLastQuestion) {
  EXPECT_EQ(render(R"({"chat_template_kwargs": {"thinking": true}, "messages": [
      {"role": "system", "content": "S"}, {"role": "user", "content": "Q"},
      {"role": "assistant", "reasoning_content": "R", "content": "A"}, {"role": "user", "content": "P"}]})"),
            "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜></think>A<｜end▁of▁sentence｜>"
            "<｜User｜>P<｜Assistant｜><think>");
}

TEST(DeepseekV32Format, ShowsAResultWithoutACallAsAUserTurn) {
  EXPECT_EQ(render(R"({"messages": [{"role": "tool", "content": "X"}]})"),
            "<｜begin▁of▁sentence｜><｜User｜>Tool result:\nX<｜Assistant｜></think>");
}

}  // namespace
}  // namespace tandem
