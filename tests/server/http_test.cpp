#include <future>
#include <thread>

#include "base/error.h"
#include "scripted_server.h"

namespace tandem::test {
namespace {

using Http = ScriptedServer;

constexpr std::string_view kStream = R"({"text": "a", "stream": true})";

TEST_F(Http, AnswersPipelinedRequestsInOrder) {
  client.post("/generate", R"({"text": "a"})");
  client.send("GET /nowhere HTTP/1.1\r\n\r\nHEAD /v1/models HTTP/1.1\r\n\r\n");
  const Job job = engine.take();
  job.say("b");
  job.end();
  EXPECT_EQ(reply()["text"], "b");
  EXPECT_EQ(client.read_response().status, 404);
  EXPECT_EQ(client.read_head().status, 200);
  EXPECT_EQ(client.get("/health?verbose=1").head.substr(0, 15), "HTTP/1.1 200 OK");
}

TEST_F(Http, AsksForABodyThatWaitsForContinue) {
  client.send("POST /generate HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n");
  EXPECT_EQ(client.read_head().status, 100);
  client.send("8\r\n{\"text\":\r\n5\r\n\"hi\"}\r\n0\r\n\r\n");
  EXPECT_EQ(engine.take().request.prompt, tokens_of("hi"));
}

TEST_F(Http, StreamsToAnOldClientWithoutChunks) {
  client.send(fmt::format("POST /generate HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}", kStream.size(), kStream));
  const Job job = engine.take();
  job.say("b");
  EXPECT_NE(client.read_head().head.find("Connection: close"), std::string::npos);
  job.end();
  EXPECT_EQ(parse_events(client.read_until_closed()).size(), 2);
}

TEST_F(Http, RefusesWhatIsTooLargeOrNotHttp) {
  const auto status_for = [&](const std::string& bytes) {
    HttpClient other(port());
    other.send(bytes);
    return other.read_response().status;
  };
  const size_t too_long = kMaxBodyBytes + 1;
  const std::string head = fmt::format("POST /generate HTTP/1.1\r\nContent-Length: {}\r\n", too_long);
  EXPECT_EQ(status_for(head + "Expect: 100-continue\r\n\r\n"), 413);
  EXPECT_EQ(status_for(head + "\r\n" + std::string(too_long, ' ')), 413);
  EXPECT_EQ(status_for(fmt::format("GET / HTTP/1.1\r\nA: {0}\r\nB: {0}\r\nC: {0}\r\n\r\n", std::string(40'000, 'x'))),
            431);
  EXPECT_EQ(status_for("\x16\x03\x01 hello\r\n\r\n"), 400);
  EXPECT_EQ(status_for("POST /generate HTTP/1.1\r\nContent-Length: -1\r\n\r\n"), 400);
  EXPECT_EQ(status_for("GET /generate HTTP/1.1\r\n\r\n"), 405);
  EXPECT_EQ(status_for("GET /%ff%0d%0a% HTTP/1.1\r\n\r\n"), 404);
}

TEST_F(Http, ADisconnectCancelsEverySequence) {
  for (const char* stream : {"true", "false"}) {
    std::optional<HttpClient> other(port());
    other->post("/generate", fmt::format(R"({{"text": ["a", "b"], "stream": {}}})", stream));
    const Job first = engine.take();
    const Job second = engine.take();
    EXPECT_FALSE(*first.cancelled);
    other.reset();
    EXPECT_TRUE(first.gets_cancelled());
    EXPECT_TRUE(second.gets_cancelled());
  }
}

TEST_F(Http, AConnectionThatItsClientHasEndedIsClosed) {
  for (int requests = 0; requests < 30; ++requests) {
    HttpClient other(port());
    for (int i = 0; i < requests % 3; ++i) other.get("/health");
    std::this_thread::sleep_for(std::chrono::milliseconds(requests % 2));
    other.finish_sending();
    EXPECT_EQ(other.read_until_closed(), "");
  }
}

TEST_F(Http, AClientThatStopsReadingHoldsUpNeitherOthersNorTheStop) {
  const Job job =
      submit("/generate", R"({"text": "a", "stream": true, "return_logprob": true, "top_logprobs_num": 1})");
  job.sink({.token = TokenScore{.token = 'b', .top = {400'000, {'c', -0.1F}}}});
  client.read_head();
  EXPECT_TRUE(job.say("more"));
  EXPECT_EQ(HttpClient(port()).get("/health").status, 200);
  auto stopping = std::async(std::launch::async, [&] { api.http().stop("Goodbye"); });
  EXPECT_EQ(stopping.wait_for(std::chrono::seconds(20)), std::future_status::ready);
}

TEST_F(Http, StoppingTellsOpenRequestsWhy) {
  const Job streaming = submit("/generate", kStream);
  streaming.say("b");
  client.read_head();
  next_event();
  HttpClient waiting(port());
  waiting.post("/v1/completions", R"({"prompt": "a"})");
  const Job queued = engine.take();

  api.http().stop("The GPU is gone");
  EXPECT_EQ(next_event(), R"({"error": {"message": "The GPU is gone"}})"_json);
  EXPECT_EQ(client.read_chunk(), "");
  const Response response = waiting.read_response();
  EXPECT_EQ(response.status, 503);
  EXPECT_EQ(Json::parse(response.body)["message"], "The GPU is gone");
  EXPECT_TRUE(*streaming.cancelled && *queued.cancelled);
}

TEST_F(Http, AnswersUnavailableUntilTheModelIsLoaded) {
  server::Api loading("127.0.0.1", 0, {});
  HttpClient early(loading.http().port());
  EXPECT_EQ(early.get("/health").status, 503);
  early.post("/generate", kStream);
  EXPECT_EQ(early.read_response().status, 503);
  loading.open(model);
  EXPECT_EQ(early.get("/health").status, 200);
}

TEST_F(Http, TheKeyGuardsEverythingButHealthAndMetrics) {
  server::Api guarded("127.0.0.1", 0, {"sesame"});
  guarded.open(model);
  HttpClient visitor(guarded.http().port());
  for (const char* path : {"/health", "/metrics"}) EXPECT_EQ(visitor.get(path).status, 200);
  for (const char* path : {"/flush_cache", "/get_server_info", "/abort_request", "/tokenize", "/health/../v1/models"}) {
    EXPECT_EQ(visitor.get(path).status, 401) << path;
  }
  EXPECT_EQ(visitor.get("/v1/models", "authorization: bearer sesame\r\n").status, 200);
  for (const char* wrong : {"", "sesame", "Bearer sesam", "Bearer sesamE", "Bearer sesame2", "Basics sesame"}) {
    EXPECT_EQ(visitor.get("/v1/models", fmt::format("Authorization: {}\r\n", wrong)).status, 401) << wrong;
  }
  visitor.post("/generate", kStream);
  EXPECT_EQ(visitor.read_response().status, 401);
}

TEST_F(Http, ABusyPortIsAnError) { EXPECT_THROW(server::Api("127.0.0.1", port(), {}), Error); }

}  // namespace
}  // namespace tandem::test
