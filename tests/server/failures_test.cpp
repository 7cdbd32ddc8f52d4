// What clients and the log are told when a request waits, fails or is cut short.

#include <thread>

#include "agent_server.h"

namespace tandem::test {
namespace {

using Failures = AgentServer;

std::vector<std::string> types_of(const std::vector<Json>& events) {
  std::vector<std::string> types;
  types.reserve(events.size());
  for (const Json& event : events) types.push_back(event["type"]);
  return types;
}

TEST_F(Failures, AFullContextIsToldInEachProtocolsWords) {
  const size_t overhead = exchange(kChatRoute, asking(kChatRoute, "{}", "")).prompt.size();
  engine.shown_info.context_length = 100;
  const std::string text(150 - overhead, 'a');
  const auto error_of = [&](std::string_view route, const std::string& body) {
    client.post(route, body);
    const Response response = client.read_response();
    EXPECT_EQ(response.status, 400) << route;
    EXPECT_TRUE(has(response.body, "--context-length")) << route;
    return Json::parse(response.body)["error"];
  };
  for (const std::string_view route : {kChatRoute, kResponsesRoute}) {
    const Json error = error_of(route, asking(route, "{}", text));
    EXPECT_EQ(error["code"], "context_length_exceeded");
    EXPECT_TRUE(has(error["message"].get<std::string>(), "maximum context length is 100 tokens"));
  }
  EXPECT_EQ(error_of("/v1/completions", R"({"prompt": "a", "max_tokens": 100})")["code"], "context_length_exceeded");
  EXPECT_TRUE(error_of(kMessagesRoute, asking(kMessagesRoute, R"({"stream": true})", text))["message"]
                  .get<std::string>()
                  .starts_with("prompt is too long: 150 tokens > 100 maximum"));
  EXPECT_TRUE(has(error_of("/generate", Json{{"text", text + text}}.dump())["message"].get<std::string>(),
                  "is longer than the model's context length"));

  client.post(kResponsesRoute, asking(kResponsesRoute, R"({"stream": true})", text));
  const Response stream = client.read_response();
  EXPECT_EQ(stream.status, 200);
  const Json last = parse_events(stream.body).back();
  EXPECT_EQ(last["type"], "response.failed");
  EXPECT_EQ(last["response"]["error"]["code"], "context_length_exceeded");
  EXPECT_TRUE(engine.is_idle());
}

TEST_F(Failures, AnAbortedReplyNeverLooksFinished) {
  const auto aborted = [&](std::string_view route, bool stream) {
    const Job job = submit(route, asking(route, Json{{"stream", stream}}.dump()));
    job.say("So");
    Response response = stream ? client.read_head() : Response();
    HttpClient other(port());
    other.post("/abort_request", R"({"abort_all": true})");
    other.read_response();
    if (!stream) return client.read_response();
    for (std::string chunk = client.read_chunk(); !chunk.empty(); chunk = client.read_chunk()) response.body += chunk;
    return response;
  };
  EXPECT_EQ(aborted(kMessagesRoute, false).status, 500);
  const std::string events = aborted(kMessagesRoute, true).body;
  EXPECT_EQ(parse_events(events).back()["type"], "error");
  EXPECT_FALSE(has(events, "message_stop"));
  const Json response = Json::parse(aborted(kResponsesRoute, false).body);
  EXPECT_EQ(response["status"], "cancelled");
  EXPECT_EQ(response["output"].at(0)["status"], "incomplete");
  EXPECT_FALSE(has(aborted(kResponsesRoute, true).body, "response.completed"));
}

TEST_F(Failures, AWaitingStreamIsKeptAliveWithEventsThatAddNothing) {
  const std::array<std::pair<std::string_view, std::string>, 5> requests{
      {{kChatRoute, asking(kChatRoute, R"({"stream": true})")},
       {kMessagesRoute, asking(kMessagesRoute, R"({"stream": true})")},
       {kResponsesRoute, asking(kResponsesRoute, R"({"stream": true})")},
       {"/v1/completions", R"({"prompt": "a", "echo": true, "stream": true})"},
       {"/generate", R"({"text": "a", "stream": true})"}}};
  std::deque<HttpClient> clients;
  std::vector<Job> jobs;
  for (const auto& [route, body] : requests) {
    clients.emplace_back(port()).post(route, body);
    jobs.push_back(engine.take());
  }
  std::vector<std::vector<Json>> waits;
  for (HttpClient& waiting : clients) {
    EXPECT_EQ(waiting.read_head().status, 200);
    waits.push_back(parse_events(waiting.read_chunk()));
  }
  EXPECT_EQ(waits[0].at(0)["choices"][0]["delta"], R"({"role": "assistant", "content": ""})"_json);
  EXPECT_EQ(types_of(waits[1]), (std::vector<std::string>{"message_start", "ping"}));
  EXPECT_EQ(types_of(waits[2]), (std::vector<std::string>{"response.created", "response.in_progress"}));
  EXPECT_EQ(waits[3].at(0)["choices"][0]["text"], "");
  EXPECT_EQ(waits[4].at(0)["text"], "");
  EXPECT_EQ(types_of(parse_events(clients[2].read_chunk())), std::vector<std::string>{"response.in_progress"});

  for (const Job& job : jobs) job.emit('b', Finish::kLength);
  std::vector<std::string> rests;
  for (HttpClient& waiting : clients) {
    std::string& rest = rests.emplace_back();
    for (std::string chunk = waiting.read_chunk(); !chunk.empty(); chunk = waiting.read_chunk()) rest += chunk;
  }
  EXPECT_FALSE(has(rests[0], "role") || has(rests[1], "message_start") || has(rests[2], "response.created"));
  EXPECT_TRUE(has(rests[3], R"("text":"ab")"));
}

TEST_F(Failures, TheLogHasReasonsRatesAndCancellationsButNoPrompt) {
  const CapturedLog log;
  refusal(kChatRoute, asking(kChatRoute, R"({"temperature": -2})", "PRIVATE"));
  refusal(kMessagesRoute, R"({"messages": [{"content": "PRIVATE\x"}]})");
  client.get("/nowhere?key=PRIVATE");
  const Job job = submit("/generate", R"({"text": "PRIVATE"})");
  job.sink({.token = TokenScore{.token = 'x'}, .cached_tokens = 3, .prefill_seconds = 0.01});
  job.end();
  reply();
  std::optional<HttpClient> leaving(port());
  leaving->post("/generate", R"({"text": "PRIVATE"})");
  const Job left = engine.take();
  leaving.reset();
  ASSERT_TRUE(left.gets_cancelled());

  const std::string text = log.text();
  for (const char* line : {"POST /v1/chat/completions: 400 temperature", "POST /v1/messages: 400 The body is not valid",
                           "GET /nowhere: 404", "7 prompt tokens, 3 of them cached, and 2 new ones",
                           "prefill 400 tokens/s; decode ", "cancelled"})
    EXPECT_TRUE(has(text, line)) << line << " in " << text;
  EXPECT_FALSE(has(text, "PRIVATE")) << text;
}

}  // namespace
}  // namespace tandem::test
