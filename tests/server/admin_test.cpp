#include "scripted_server.h"

namespace tandem::test {
namespace {

class Operations : public ScriptedServer {
 protected:
  Response other_posts(std::string_view path, std::string_view body) {
    HttpClient other(port());
    other.post(path, body);
    return other.read_response();
  }
};

TEST_F(Operations, AnAbortEndsOnlyTheSequencesWithThatId) {
  const Job first = submit("/generate", R"({"text": ["a", "b"], "rid": ["one", "one more"]})");
  const Job second = engine.take();
  first.say("x");
  EXPECT_EQ(other_posts("/abort_request", R"({"rid": "one"})").status, 200);
  EXPECT_TRUE(*first.cancelled);
  EXPECT_FALSE(*second.cancelled);
  first.say("late");
  second.end();
  const Json results = reply();
  EXPECT_EQ(results[0]["text"], "x");
  EXPECT_EQ(results[0]["meta_info"]["finish_reason"]["type"], "abort");
  EXPECT_EQ(results[1]["meta_info"]["finish_reason"]["type"], "stop");
}

TEST_F(Operations, AbortAllEndsARequestThatHasNotBegun) {
  submit("/v1/completions", R"({"prompt": "abc", "echo": true, "logprobs": 1, "stream": true})");
  EXPECT_EQ(other_posts("/abort_request", "{}").status, 400);
  EXPECT_EQ(other_posts("/abort_request", R"({"abort_all": true})").status, 200);
  EXPECT_EQ(events().back()["choices"][0]["finish_reason"], "abort");
}

TEST_F(Operations, AFullQueueRefusesAtOnceAndRecovers) {
  model.max_queued = 1;
  const Job running = submit("/generate", R"({"text": "a"})");
  EXPECT_EQ(other_posts("/generate", R"({"text": ["a", "b"]})").status, 503);
  EXPECT_TRUE(engine.is_idle());
  running.end();
  reply();
  EXPECT_EQ(submit("/generate", R"({"text": ["c", "d"]})").request.prompt, tokens_of("c"));
  EXPECT_EQ(engine.take().request.place_in_batch, 1);
}

TEST_F(Operations, TheCacheIsFlushedOnlyWhenIdle) {
  const Job job = submit("/generate", R"({"text": "a"})");
  EXPECT_EQ(other_posts("/flush_cache", "").status, 400);
  EXPECT_EQ(engine.flushes, 0);
  job.end();
  reply();
  EXPECT_EQ(client.get("/flush_cache").status, 200);
  EXPECT_EQ(engine.flushes, 1);
}

TEST_F(Operations, ReuseIsReportedAndCounted) {
  model.name = "a\"b\n";
  const Job job = submit("/v1/completions", R"({"prompt": "abcd"})");
  job.sink({.token = TokenScore{.token = 'x'}, .cached_tokens = 3});
  job.end();
  EXPECT_EQ(reply()["usage"]["prompt_tokens_details"]["cached_tokens"], 3);
  const std::string text = client.get("/metrics").body;
  for (const auto& [name, value] : {std::pair{"prompt_tokens_total", "4"},
                                    {"cached_tokens_total", "3"},
                                    {"generation_tokens_total", "2"},
                                    {"num_requests_total", "1"},
                                    {"cache_hit_rate", "0.75"},
                                    {"inter_token_latency_seconds_count", "1"}}) {
    EXPECT_NE(text.find(fmt::format("\nsglang:{}{} {}\n", name, R"({model_name="a\"b\n"})", value)), std::string::npos)
        << name;
  }
}

TEST_F(Operations, TheHealthProbeNeedsAToken) {
  for (const auto& [finish, status] : {std::pair{Finish::kLength, 200}, {Finish::kFailed, 503}}) {
    client.send("GET /health_generate HTTP/1.1\r\n\r\n");
    engine.take().emit('x', finish);
    EXPECT_EQ(client.read_response().status, status);
  }
}

TEST_F(Operations, TextGoesToIdsAndBack) {
  client.post("/tokenize", R"({"prompt": "hi<eos>"})");
  EXPECT_EQ(reply(), R"({"tokens": [104, 105, 256], "count": 3, "max_model_len": 200})"_json);
  client.post("/v1/tokenize", R"({"prompt": ["a", ""]})");
  EXPECT_EQ(reply()["tokens"], "[[97], []]"_json);
  client.post("/detokenize", R"({"tokens": [104, 105, 256]})");
  EXPECT_EQ(reply()["text"], "hi");
  client.post("/detokenize", R"({"tokens": [[256], []], "skip_special_tokens": false})");
  EXPECT_EQ(reply()["text"], R"(["<eos>", ""])"_json);
  for (const char* body : {"{}", R"({"prompt": [1]})", "[]"}) EXPECT_NE(refusal("/tokenize", body), "");
  for (const char* body : {"{}", R"({"tokens": [260]})", R"({"tokens": [[1], 2]})"})
    EXPECT_NE(refusal("/detokenize", body), "");
}

}  // namespace
}  // namespace tandem::test
