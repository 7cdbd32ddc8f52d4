// Switches and defaults that every protocol shares.

#include <set>

#include "agent_server.h"
#include "server/protocols/chat.h"

namespace tandem::test {
namespace {

class ChatOptions : public AgentServer, public testing::WithParamInterface<std::string_view> {
 protected:
  Request request_with(std::string_view fields) { return exchange(GetParam(), asking(GetParam(), fields)); }
  bool thinks(std::string_view fields) {
    return prompt_of(GetParam(), asking(GetParam(), fields)).ends_with("<think>");
  }
};

std::shared_ptr<const server::Json> flag_value(std::string_view text) {
  return std::make_shared<const server::Json>(server::parse_object(text));
}

TEST_P(ChatOptions, EveryClientsThinkingSwitchWorks) {
  EXPECT_FALSE(thinks("{}"));
  for (const char* on : {R"({"thinking": {"type": "enabled"}})", R"({"thinking": {"type": "adaptive"}})",
                         R"({"thinking": true})", R"({"enable_thinking": true})", R"({"reasoning": {"enabled": true}})",
                         R"({"chat_template_kwargs": {"enable_thinking": true}})"})
    EXPECT_TRUE(thinks(on)) << on;
  EXPECT_EQ(thinks(R"({"reasoning": {"effort": "low"}})"), GetParam() != kMessagesRoute);
  EXPECT_TRUE(has(refusal(GetParam(), asking(GetParam(), R"({"thinking": {"type": "on"}})")), "thinking.type"));

  model.template_kwargs = flag_value(R"({"enable_thinking": true})");
  EXPECT_TRUE(thinks("{}"));
  for (const char* off : {R"({"thinking": {"type": "disabled"}})", R"({"enable_thinking": false})",
                          R"({"chat_template_kwargs": {"thinking": false}})", R"({"reasoning_effort": "none"})"})
    EXPECT_FALSE(thinks(off)) << off;
}

TEST_P(ChatOptions, StopStringsWaitForTheEndOfTheReasoning) {
  const char* key = GetParam() == kMessagesRoute ? "stop_sequences" : "stop";
  const Job job = submit(GetParam(), asking(GetParam(), Json{{key, {"?"}}, {"thinking", true}}.dump()));
  EXPECT_TRUE(job.say("9 or 10?</think>Ten"));
  EXPECT_FALSE(job.say("?"));
  EXPECT_TRUE(has(reply().dump(), R"("Ten")"));
}

TEST_P(ChatOptions, RefusedFieldsAreRefused) {
  for (const char* field : {"guided_json", "bad_words", "lora_path", "suffix", "chat_template", "prompt_logprobs"})
    EXPECT_TRUE(has(refusal(GetParam(), asking(GetParam(), Json{{field, "x"}}.dump())), field));
  EXPECT_TRUE(has(refusal(GetParam(), asking(GetParam(), R"({"best_of": 2})")), "best_of"));
  EXPECT_TRUE(has(refusal(GetParam(), asking(GetParam(), R"({"model": "org/toy:adapter"})")), "LoRA"));
}

TEST_P(ChatOptions, SaltsReachTheEngineApart) {
  std::set<std::string> salts;
  for (const char* fields :
       {"{}", R"({"cache_salt": "ab"})", R"({"extra_key": "ab"})", R"({"cache_salt": "a", "extra_key": "b"})"})
    EXPECT_TRUE(salts.insert(request_with(fields).cache_salt).second) << fields;
  EXPECT_TRUE(salts.contains(exchange("/generate", R"({"text": "a", "extra_key": "ab"})").cache_salt));
  EXPECT_NE(exchange("/generate", R"({"text": "a", "extra_key": "ab"})").cache_salt, "");
  EXPECT_NE(exchange("/v1/completions", R"({"prompt": "a", "cache_salt": "ab"})").cache_salt, "");
}

TEST_P(ChatOptions, TheServersDefaultsLieBetweenTheModelsAndTheRequests) {
  model.chat_defaults = {.temperature = 0.5F, .top_p = 0.5F, .top_k = 5};
  model.preferred_sampling = flag_value(R"({"top_p": 0.25, "top_k": 6, "max_new_tokens": 500})");
  const SamplingParams sampling = request_with(R"({"top_k": 7, "presence_penalty": 1})").sampling;
  EXPECT_EQ(std::tuple(sampling.temperature, sampling.top_p, sampling.top_k), std::tuple(0.5, 0.25, 7));
  EXPECT_EQ(std::tuple(sampling.max_new_tokens, sampling.presence_penalty), std::tuple(500, 1));
}

INSTANTIATE_TEST_SUITE_P(Protocols, ChatOptions, testing::Values(kChatRoute, kMessagesRoute, kResponsesRoute));

using Defaults = AgentServer;

TEST_F(Defaults, ApplyToRawPromptsAndAreCheckedAtStartUp) {
  model.preferred_sampling = flag_value(R"({"temperature": 0.25})");
  EXPECT_EQ(exchange("/generate", R"({"text": "a"})").sampling.temperature, 0.25);
  EXPECT_EQ(exchange("/v1/completions", R"({"prompt": "a"})").sampling.temperature, 0.25);
  server::check_preferred_sampling(model);
  for (const char* bad :
       {R"({"temprature": 1})", R"({"top_p": 2})", R"({"top_k": "5"})", R"({"stop_token_ids": [260]})"}) {
    model.preferred_sampling = flag_value(bad);
    EXPECT_THROW(server::check_preferred_sampling(model), Error) << bad;
  }
  model.preferred_sampling.reset();
  model.template_kwargs = flag_value(R"({"thinking": "yes"})");
  EXPECT_THROW(server::check_template_kwargs(model), Error);
}

TEST_F(Defaults, SeedRequestsThatBringNoSeed) {
  const auto two_seeds = [&](std::optional<uint64_t> first, bool deterministic) {
    model.default_seeds = std::make_unique<server::DefaultSeeds>(first, deterministic);
    const auto seed = [&] { return exchange("/generate", R"({"text": "a"})").sampling.seed.value(); };
    return std::array{seed(), seed()};
  };
  EXPECT_EQ(two_seeds({}, true), (std::array<uint64_t, 2>{42, 42}));
  const auto seeded = two_seeds(7, false);
  EXPECT_NE(seeded[0], seeded[1]);
  EXPECT_EQ(two_seeds(7, false), seeded);
  EXPECT_NE(two_seeds({}, false), two_seeds({}, false));
}

}  // namespace
}  // namespace tandem::test
