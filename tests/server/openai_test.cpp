#include "scripted_server.h"

namespace tandem::test {
namespace {

constexpr std::string_view kCompletions = "/v1/completions";
constexpr std::string_view kChat = "/v1/chat/completions";

using Completions = ScriptedServer;
using Chat = ScriptedServer;
using Models = ScriptedServer;

std::string chat_with(std::string_view fields) {
  return fmt::format(R"({{{}, "messages": [{{"role": "user", "content": "hi"}}]}})", fields);
}

TEST_F(Models, AreFoundByAnIdWithASlash) {
  const Json card = Json::parse(client.get("/v1/models").body)["data"].at(0);
  EXPECT_EQ(card["id"], "org/toy");
  EXPECT_EQ(card["max_model_len"], kContext);
  EXPECT_EQ(Json::parse(client.get("/v1/models/org/toy").body), card);
  EXPECT_EQ(Json::parse(client.get("/v1/models/org%2Fto%79").body), card);
  EXPECT_EQ(client.get("/v1/models/other").status, 404);
}

TEST_F(Completions, CountEachPromptOnce) {
  client.post(kCompletions, R"({"prompt": ["ab", [1, 2, 3]], "n": 2, "stop": "!", "best_of": 1})");
  for (const char* text : {"0!", "1!", "2!", "3!"}) {
    const Job job = engine.take();
    EXPECT_EQ(job.request.sampling.max_new_tokens, 16);
    job.say(text);
  }
  const Json result = reply();
  EXPECT_EQ(result["object"], "text_completion");
  EXPECT_EQ(result["choices"].at(3),
            R"({"index": 3, "text": "3", "logprobs": null, "finish_reason": "stop", "matched_stop": "!"})"_json);
  EXPECT_EQ(result["usage"], R"({"prompt_tokens": 5, "completion_tokens": 8, "total_tokens": 13, "reasoning_tokens": 0,
    "prompt_tokens_details": {"cached_tokens": 0}, "completion_tokens_details": {"reasoning_tokens": 0}})"_json);
}

TEST_F(Completions, EchoScoresThePrompt) {
  const Job job = submit(kCompletions, R"({"prompt": "<tool>é", "echo": true, "logprobs": 1, "max_tokens": 1})");
  EXPECT_EQ(job.request.score_prompt_from, 1);
  job.sink({.prompt_scores = {{0xc3, -1, {{'x', -0.5F}}}, {0xa9, -2, {{259, -0.25F}}}},
            .token = TokenScore{'s', -3, {{'s', -3}}},
            .finish = Finish::kLength});
  const Json choice = reply()["choices"].at(0);
  EXPECT_EQ(choice["text"], "<tool>és");
  EXPECT_EQ(choice["finish_reason"], "length");
  EXPECT_EQ(choice["logprobs"], R"({
    "tokens": ["<tool>", "bytes:\\xc3", "bytes:\\xa9", "s"], "token_logprobs": [null, -1, -2, -3],
    "top_logprobs": [null, {"x": -0.5}, {"token_id:259": -0.25}, {"s": -3}], "text_offset": [0, 6, 7, 7]})"_json);
}

TEST_F(Completions, StreamOnlyWhatIsNew) {
  const Job job = submit(kCompletions, R"({"prompt": [104, 105], "echo": true, "logprobs": 0, "stream": true})");
  job.sink({.prompt_scores = {{'i', -1}}, .token = TokenScore{'a', -2}});
  client.read_head();
  EXPECT_EQ(next_event()["choices"][0]["text"], "hia");
  job.emit('b', Finish::kLength);
  const std::vector<Json> rest = parse_events(client.read_chunk());
  ASSERT_EQ(rest.size(), 1);
  EXPECT_EQ(rest[0]["choices"][0]["text"], "b");
  EXPECT_EQ(rest[0]["choices"][0]["logprobs"],
            R"({"tokens": ["b"], "token_logprobs": [-0.5], "top_logprobs": [{}], "text_offset": [3]})"_json);
}

TEST_F(Completions, RefuseWhatTheyCannotHonour) {
  for (const char* field :
       {R"("suffix": "x")", R"("best_of": 2)", R"("guided_regex": "a+")", R"("model": "org/toy:adapter")",
        R"("logprobs": true)", R"("max_tokens": -1)", R"("stream_options": 1)"}) {
    refusal(kCompletions, fmt::format(R"({{"prompt": "a", {}}})", field));
  }
  EXPECT_EQ(refusal(kCompletions, "{}"), "prompt is required");
}

TEST_F(Chat, RendersItsMessagesAndRunsToTheContextsEnd) {
  const Job job = submit(kChat, R"({"model": "any", "messages": [
    {"role": "system", "content": "s"}, {"role": "user", "content": [{"type": "text", "text": "hi"}]}]})");
  EXPECT_EQ(job.request.prompt, tokens_of("[system]s[user]hi[bot]"));
  EXPECT_EQ(job.request.sampling.max_new_tokens, kContext - 22);
  job.say("yo");
  job.end();
  const Json result = reply();
  EXPECT_EQ(result["object"], "chat.completion");
  EXPECT_EQ(result["model"], "org/toy");
  EXPECT_EQ(result["choices"], R"([{"index": 0, "message": {"role": "assistant", "content": "yo"}, "logprobs": null,
                                    "finish_reason": "stop", "matched_stop": 256}])"_json);
  EXPECT_EQ(result["usage"], R"({"prompt_tokens": 22, "completion_tokens": 3, "total_tokens": 25,
    "reasoning_tokens": 0, "completion_tokens_details": {"reasoning_tokens": 0},
                                 "prompt_tokens_details": {"cached_tokens": 0}})"_json);
}

TEST_F(Chat, OverridesTheModelsDefaults) {
  model.chat_defaults = {.temperature = 0.5F, .top_k = 20};
  const SamplingParams sampling =
      submit(kChat, chat_with(R"("temperature": 0, "max_tokens": 9, "max_completion_tokens": 5, "seed": -1)"))
          .request.sampling;
  EXPECT_EQ(std::tuple(sampling.temperature, sampling.top_k, sampling.max_new_tokens), std::tuple(0, 20, 5));
  EXPECT_EQ(sampling.seed, UINT64_MAX);
}

TEST_F(Chat, StreamsTheRoleOnceAndTheUsageLast) {
  const Job job = submit(kChat, chat_with(R"("stream": true, "stream_options": {"include_usage": true})"));
  job.say("a");
  client.read_head();
  const Json first = next_event();
  EXPECT_EQ(first["object"], "chat.completion.chunk");
  EXPECT_EQ(first["choices"][0]["delta"], R"({"role": "assistant", "content": "a"})"_json);
  EXPECT_EQ(first["choices"][0]["finish_reason"], nullptr);
  job.emit('b', Finish::kLength);
  const std::vector<Json> rest = parse_events(client.read_chunk());
  ASSERT_EQ(rest.size(), 2);
  EXPECT_EQ(rest[0]["id"], first["id"]);
  EXPECT_EQ(rest[0]["choices"][0]["delta"], R"({"content": "b"})"_json);
  EXPECT_EQ(rest[0]["choices"][0]["finish_reason"], "length");
  EXPECT_EQ(rest[1]["choices"], Json::array());
  EXPECT_EQ(rest[1]["usage"]["completion_tokens"], 2);
}

TEST_F(Chat, ReportsLogprobsWithTheirBytes) {
  const Job job = submit(kChat, chat_with(R"("logprobs": true, "top_logprobs": 1, "stream": true)"));
  EXPECT_EQ(job.request.top_logprobs, 1);
  job.sink({.token = TokenScore{'a', -2, {{0xc3, -1}}}, .finish = Finish::kLength});
  EXPECT_EQ(events().at(0)["choices"][0]["logprobs"], R"({"content": [{"token": "a", "logprob": -2, "bytes": [97],
    "top_logprobs": [{"token": "bytes:\\xc3", "logprob": -1, "bytes": [195]}]}]})"_json);
}

TEST_F(Chat, ShowsToolsAndTheirMarkupUnlessTheChoiceIsNone) {
  const auto exchange = [&](std::string_view choice) {
    const Job job = submit(
        kChat, chat_with(fmt::format(
                   R"("tools": [{{"type": "function", "function": {{"name": "f"}}}}], "tool_choice": "{}")", choice)));
    job.emit(kToolMark);
    job.end();
    return std::pair<std::vector<int32_t>, std::string>(job.request.prompt,
                                                        reply()["choices"][0]["message"]["content"]);
  };
  EXPECT_EQ(exchange("auto"), std::pair(tokens_of("[user]hi[tools][bot]"), std::string("<tool>")));
  EXPECT_EQ(exchange("none"), std::pair(tokens_of("[user]hi[bot]"), std::string()));
}

TEST_F(Chat, RefusesWhatItCannotHonour) {
  refusal(kChat, chat_with(R"("tool_choice": "required")"));
  refusal(kChat, chat_with(R"("tool_choice": {"type": "function", "function": {"name": "f"}})"));
  refusal(kChat, chat_with(R"("response_format": {"type": "json_schema"})"));
  refusal(kChat, R"({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]})");
  refusal(kChat, "{}");
  model.chat_format.reset();
  EXPECT_NE(refusal(kChat, chat_with(R"("n": 1)")).find("--chat-template"), std::string::npos);
}

TEST_F(Chat, AFailureInMidStreamIsAnErrorEvent) {
  const Job job = submit(kChat, chat_with(R"("stream": true)"));
  job.say("a");
  client.read_head();
  next_event();
  job.sink({.finish = Finish::kFailed, .error = "Out of luck"});
  EXPECT_EQ(next_event()["error"]["message"], "Out of luck");
}

}  // namespace
}  // namespace tandem::test
