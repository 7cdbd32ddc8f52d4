#include "models/chat_defaults.h"

#include <gtest/gtest.h>

#include "support/temp_folder.h"

namespace tandem {
namespace {

ChatDefaults defaults_for(std::string_view config, std::string_view generation_config = "{}") {
  const test::TempFolder folder;
  folder.write("config.json", config);
  folder.write("generation_config.json", generation_config);
  return chat_defaults_of(folder.path());
}

TEST(ChatDefaults, GoByModelTypeAndThenByArchitecture) {
  EXPECT_TRUE(defaults_for(R"({"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v32"})")
                  .end_of_turn.empty());
  const ChatDefaults kimi = defaults_for(R"({"architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2"})");
  EXPECT_EQ(kimi.end_of_turn, std::vector<std::string>{"<|im_end|>"});
  EXPECT_TRUE(defaults_for(R"({"architectures": ["MambaForCausalLM"]})").end_of_turn.empty());
}

TEST(ChatDefaults, TheFamilysSamplingIsOnlyForACheckpointThatHasNone) {
  constexpr std::string_view kGranite = R"({"model_type": "granitemoe"})";
  const Config family = defaults_for(kGranite, R"({"eos_token_id": 0})").sampling;
  EXPECT_EQ(family.number("temperature"), 0.7);
  EXPECT_EQ(family.number("top_p"), 0.8);
  EXPECT_EQ(family.number("top_k"), 20);
  const Config own = defaults_for(kGranite, R"({"temperature": 0.3})").sampling;
  EXPECT_EQ(own.number("temperature"), 0.3);
  EXPECT_FALSE(own.has("top_k"));
}

}  // namespace
}  // namespace tandem
