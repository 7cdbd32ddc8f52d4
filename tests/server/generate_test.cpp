#include "scripted_server.h"

namespace tandem::test {
namespace {

class Generate : public ScriptedServer {
 protected:
  Job with_params(std::string_view params, size_t prompt_length = 1) {
    return submit("/generate", body(params, prompt_length));
  }

  // What the engine is asked for.
  Request request_for(std::string_view params, size_t prompt_length = 1) {
    const Job job = with_params(params, prompt_length);
    job.emit('x', Finish::kLength);
    reply();
    return job.request;
  }

  static std::string body(std::string_view params, size_t prompt_length) {
    return fmt::format(R"({{"text": "{}", "sampling_params": {}}})", std::string(prompt_length, 'a'), params);
  }
};

TEST_F(Generate, PassesOnEverySamplingOption) {
  const SamplingParams sampling = request_for(R"({
    "max_new_tokens": 9, "min_new_tokens": 3, "temperature": 0.5, "top_p": 0.75, "top_k": 7, "min_p": 0.125,
    "frequency_penalty": 0.25, "presence_penalty": -1, "repetition_penalty": 1.5, "sampling_seed": 42,
    "stop_token_ids": [5], "logit_bias": {"17": -100}, "stop_regex": [], "regex": null, "unheard_of": 1})")
                                      .sampling;
  EXPECT_EQ(std::tuple(sampling.max_new_tokens, sampling.min_new_tokens, sampling.top_k), std::tuple(9, 3, 7));
  EXPECT_EQ(std::tuple(sampling.temperature, sampling.top_p, sampling.min_p), std::tuple(0.5, 0.75, 0.125));
  EXPECT_EQ(std::tuple(sampling.frequency_penalty, sampling.presence_penalty, sampling.repetition_penalty),
            std::tuple(0.25, -1, 1.5));
  EXPECT_EQ(sampling.seed, 42);
  EXPECT_EQ(sampling.stop_token_ids, (std::vector{5, kEos}));
  EXPECT_EQ(sampling.logit_bias, (std::vector<std::pair<int32_t, float>>{{17, -100}}));
  EXPECT_EQ(request_for(R"({"ignore_eos": true, "stop_token_ids": [5]})").sampling.stop_token_ids, std::vector{5});
}

TEST_F(Generate, OnlyADefaultLengthGivesWayToTheContext) {
  EXPECT_EQ(request_for("{}").sampling.max_new_tokens, 128);
  EXPECT_EQ(request_for("{}", kContext - 10).sampling.max_new_tokens, 10);
  EXPECT_EQ(request_for(R"({"max_new_tokens": null})").sampling.max_new_tokens, kContext - 1);
  EXPECT_EQ(request_for(R"({"max_new_tokens": 10})", kContext - 10).sampling.max_new_tokens, 10);
  refusal("/generate", body(R"({"max_new_tokens": 11})", kContext - 10));
  refusal("/generate", body(R"({"max_new_tokens": 2147483647})", 5));
  refusal("/generate", body("{}", kContext));
}

TEST_F(Generate, AutoTruncateCutsTheOutputAndThenThePrompt) {
  model.auto_truncate = true;
  EXPECT_EQ(request_for(R"({"max_new_tokens": 11})", kContext - 10).sampling.max_new_tokens, 10);
  const Request request = request_for(R"({"max_new_tokens": 11})", 2 * kContext);
  EXPECT_EQ(request.prompt.size(), kContext - 1);
  EXPECT_EQ(request.sampling.max_new_tokens, 1);
}

TEST_F(Generate, AStopTokenIsInTheIdsButNotInTheText) {
  const Job job = submit("/generate", R"({"input_ids": [1, 2, 3], "rid": "mine"})");
  job.say("ok");
  job.emit('!', Finish::kStopToken);
  Json result = reply();
  EXPECT_GT(result["meta_info"]["e2e_latency"], 0);
  result["meta_info"].erase("e2e_latency");
  EXPECT_EQ(result, R"({"text": "ok", "output_ids": [111, 107, 33], "meta_info": {
    "id": "mine", "finish_reason": {"type": "stop", "matched": 33}, "prompt_tokens": 3, "completion_tokens": 3,
    "cached_tokens": 0, "spec_verify_ct": 0, "weight_version": "default"}})"_json);

  with_params(R"({"no_stop_trim": true})").emit('!', Finish::kStopToken);
  EXPECT_EQ(reply()["text"], "!");
}

TEST_F(Generate, AStopStringEndsTheSequenceAtOnce) {
  const Job job = with_params(R"({"stop": ["END", ""]})");
  EXPECT_TRUE(job.say("an EN and an EN"));
  EXPECT_FALSE(job.say("D"));
  const Json result = reply();
  EXPECT_EQ(result["text"], "an EN and an ");
  EXPECT_EQ(result["meta_info"]["finish_reason"], R"({"type": "stop", "matched": "END"})"_json);
}

TEST_F(Generate, AStreamRepeatsItsTextAndHoldsBackWhatIsUnsettled) {
  const Job job = submit("/generate", R"({"text": "a", "stream": true, "sampling_params": {"stop": "END"}})");
  job.say("\xc3");
  client.read_head();
  EXPECT_EQ(next_event()["text"], "");
  job.say("\xa9");
  EXPECT_EQ(next_event()["text"], "é");
  job.say("E");
  const Json unsettled = next_event();
  EXPECT_EQ(unsettled["text"], "é");
  EXPECT_EQ(unsettled["meta_info"]["completion_tokens"], 3);
  EXPECT_EQ(unsettled["meta_info"]["finish_reason"], nullptr);
  job.emit('N', Finish::kLength);
  const Json last = next_event();
  EXPECT_EQ(last["text"], "éEN");
  EXPECT_EQ(last["meta_info"]["finish_reason"], R"({"type": "length", "length": 4})"_json);
}

TEST_F(Generate, InputLogprobsBeginWithAnUnscoredRow) {
  const Job job = submit("/generate", R"({"text": "abcd", "return_logprob": true, "logprob_start_len": 1,
                                          "top_logprobs_num": 1, "return_text_in_logprobs": true})");
  EXPECT_EQ(job.request.score_prompt_from, 2);
  EXPECT_EQ(job.request.top_logprobs, 1);
  job.sink({.prompt_scores = {{'c', -1, {{'x', -0.5F}}}, {'d', -2, {{'y', -0.25F}}}},
            .token = TokenScore{'e', -3, {{'z', -0.125F}}},
            .finish = Finish::kLength});
  const Json meta = reply()["meta_info"];
  EXPECT_EQ(meta["input_token_logprobs"], R"([[null, 98, "b"], [-1, 99, "c"], [-2, 100, "d"]])"_json);
  EXPECT_EQ(meta["input_top_logprobs"], R"([null, [[-0.5, 120, "x"]], [[-0.25, 121, "y"]]])"_json);
  EXPECT_EQ(meta["output_token_logprobs"], R"([[-3, 101, "e"]])"_json);
  EXPECT_EQ(meta["output_top_logprobs"], R"([[[-0.125, 122, "z"]]])"_json);
}

TEST_F(Generate, ThePromptIsScoredOnlyWhenAskedFor) {
  for (const auto& [start, rows] : {std::pair{-1, "[[null, 98, null]]"}, {1, "[[null, 98, null]]"}, {2, "[]"}}) {
    const Job job =
        submit("/generate", fmt::format(R"({{"text": "ab", "return_logprob": true, "logprob_start_len": {}}})", start));
    EXPECT_EQ(job.request.score_prompt_from, std::nullopt);
    job.end();
    EXPECT_EQ(reply()["meta_info"]["input_token_logprobs"], Json::parse(rows));
  }
}

TEST_F(Generate, ABatchKeepsItsOrderAndEachPromptsOptions) {
  const Job a1 = submit("/generate", R"({"text": ["a", "b"], "sampling_params": [{"n": 2, "sampling_seed": 7}, {}]})");
  const Job a2 = engine.take();
  const Job b = engine.take();
  EXPECT_EQ(a2.request.prompt, tokens_of("a"));
  EXPECT_NE(a2.request.sampling.seed.value(), a1.request.sampling.seed.value());
  EXPECT_NE(b.request.sampling.seed, a1.request.sampling.seed);
  b.emit('3', Finish::kLength);
  a1.emit('1', Finish::kLength);
  a2.emit('2', Finish::kLength);
  std::string texts;
  for (const Json& result : reply()) texts += result["text"];
  EXPECT_EQ(texts, "123");

  submit("/generate", R"({"input_ids": [[1]]})").end();
  EXPECT_TRUE(reply().is_array());
}

TEST_F(Generate, AnEngineFailureFailsTheWholeRequest) {
  const Job failing = submit("/generate", R"({"text": ["a", "b"]})");
  const Job other = engine.take();
  failing.sink({.finish = Finish::kFailed, .error = "The logits are not finite"});
  const Response response = client.read_response();
  EXPECT_EQ(response.status, 500);
  EXPECT_EQ(response.body, R"({"error":{"message":"The logits are not finite"}})");
  EXPECT_TRUE(other.gets_cancelled());
}

TEST_F(Generate, TokenIdsWorkWithoutATokenizer) {
  model.tokenizer.reset();
  submit("/generate", R"({"input_ids": [1]})").emit('x', Finish::kLength);
  const Json result = reply();
  EXPECT_EQ(result["text"], "");
  EXPECT_EQ(result["output_ids"], Json::array({120}));
  EXPECT_NE(refusal("/generate", R"({"text": "a"})").find("tokenizer"), std::string::npos);
  refusal("/generate", R"({"input_ids": [1], "sampling_params": {"stop": "x"}})");
}

TEST_F(Generate, ARefusalNamesWhatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "not valid JSON"},
      {"{\"text\": \"\xff\"}", "not valid JSON"},
      {R"({"text": "a"} x)", "not valid JSON"},
      {std::string(100'000, '['), "nests deeper"},
      {"null", "object"},
      {"{}", "text or input_ids"},
      {R"({"text": "a", "input_ids": [1]})", "not both"},
      {R"({"text": [1]})", "text must be a string"},
      {R"({"text": ["a", null]})", "text[1]"},
      {R"({"input_ids": "a"})", "input_ids must be a list"},
      {R"({"input_ids": [[1], [2, 4294967297]]})", "input_ids[1][1]"},
      {R"({"text": "a", "stream": "yes"})", "stream"},
      {R"({"text": ["a", "b"], "sampling_params": [{}]})", "one entry for each"},
      {R"({"text": "a", "return_logprob": true, "logprob_start_len": 2})", "logprob_start_len"},
      {R"({"text": "a", "return_logprob": true, "top_logprobs_num": 65})", "top_logprobs_num"},
      {R"({"text": "a", "token_ids_logprob": [0]})", "token_ids_logprob is not supported"},
      {R"({"text": "a", "lora_path": "x"})", "lora_path is not supported"},
      {R"({"text": ["a", "b"], "sampling_params": {"n": 2049}})", "4096 sequences"},
      {body(R"({"json_schema": "7"})", 1), "sampling_params.json_schema must be a JSON schema"},
      {body(R"({"temperature": "hot"})", 1), "sampling_params.temperature"},
      {body(R"({"temperature": 1e300})", 1), "sampling_params.temperature"},
      {body(R"({"max_new_tokens": 1.5})", 1), "max_new_tokens"},
      {body(R"({"logit_bias": {"1x": 1}})", 1), "logit_bias.1x"},
      {body(R"({"stop": [3]})", 1), "stop[0]"},
      {body(Json{{"n", 4096}, {"stop_token_ids", std::vector(4096, 1)}}.dump(), 1), "too large"},
  };
  for (const auto& [request, expected] : cases) {
    const std::string message = refusal("/generate", request);
    EXPECT_NE(message.find(expected), std::string::npos) << message;
  }
}

TEST_F(Generate, ARepeatedKeyTakesItsLastValue) {
  EXPECT_EQ(submit("/generate", R"({"text": "a", "stream": false, "text": "b"})").request.prompt, tokens_of("b"));
}

TEST_F(Generate, AnObjectOfManyKeysIsReadInLinearTime) {
  std::string request = R"({"text": "a")";
  for (int key = 0; key < 500'000; ++key) request += fmt::format(R"(,"{}":0)", key);
  EXPECT_EQ(submit("/generate", request + "}").request.prompt, tokens_of("a"));
}

}  // namespace
}  // namespace tandem::test
