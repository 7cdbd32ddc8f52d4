// What browsers send for other sites' pages, and what is refused before a body is read.

#include <deque>

#include "agent_server.h"

namespace tandem::test {
namespace {

using Guard = ScriptedServer;

// Of a request that does no harm if it is let in.
Response tokenize_at(server::Api& api, std::string_view headers) {
  HttpClient visitor(api.http().port());
  visitor.post("/tokenize", R"({"prompt": "a"})", headers);
  return visitor.read_response();
}

std::string upload_head(size_t bytes, std::string_view path = "/generate") {
  return fmt::format("POST {} HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {}\r\n\r\n", path, bytes);
}

TEST_F(Guard, AnotherSitesPageIsRefused) {
  for (const char* foreign : {"Origin: http://evil.test\r\n", "Origin: null\r\n", "Sec-Fetch-Site: cross-site\r\n",
                              "Host: localhost:30000\r\nOrigin: http://localhost:3000\r\nSec-Fetch-Site: same-site\r\n",
                              "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Mode: navigate\r\n"}) {
    const Response response = tokenize_at(api, foreign);
    EXPECT_EQ(response.status, 403) << foreign;
    EXPECT_TRUE(has(response.body, "--allowed-origins"));
    for (const char* path : {"/flush_cache", "/health_generate"})
      EXPECT_EQ(client.get(path, foreign).status, 403) << foreign;
  }
  EXPECT_EQ(client.get("/flush_cache", "User-Agent: Mozilla/5.0\r\nAccept-Language: en\r\n").status, 403);
  EXPECT_EQ(engine.flushes, 0);
  EXPECT_TRUE(engine.is_idle());
  EXPECT_EQ(client.get("/", "Sec-Fetch-Site: cross-site\r\nSec-Fetch-Mode: navigate\r\n").status, 200);
}

TEST_F(Guard, OurOwnPageAndOrdinaryClientsAreNot) {
  for (const char* own : {"Sec-Fetch-Mode: cors\r\nAccept-Language: *\r\nUser-Agent: node\r\n",
                          "Host: localhost:30000\r\nOrigin: http://localhost:30000\r\n",
                          "Host: 127.0.0.1\r\nOrigin: https://proxy.test\r\nSec-Fetch-Site: same-origin\r\n",
                          "Host: 127.0.0.1\r\nOrigin: http://proxy.test\r\nX-Tandem-Page: 1\r\n"})
    EXPECT_EQ(tokenize_at(api, own).status, 200) << own;
}

TEST_F(Guard, AForeignHostIsRefusedOnLoopbackWithNoKey) {
  for (const char* host : {"localhost", "LocalHost:1", "127.0.0.2:80", "[::1]:30000", "0.0.0.0:30000", "a.localhost"})
    EXPECT_EQ(tokenize_at(api, fmt::format("Host: {}\r\n", host)).status, 200) << host;
  for (const char* host : {"evil.test:30000", "localhost.evil.test", "127.0.0.1.evil.test", "evillocalhost"}) {
    const Response response = tokenize_at(api, fmt::format("Host: {}\r\nSec-Fetch-Site: same-origin\r\n", host));
    EXPECT_EQ(response.status, 403) << host;
    EXPECT_TRUE(has(response.body, "--allowed-hosts"));
  }
  server::Api listed("127.0.0.1", 0, {.hosts = {"proxy.test"}});
  listed.open(model);
  EXPECT_EQ(tokenize_at(listed, "Host: Proxy.test:8443\r\n").status, 200);
  EXPECT_EQ(tokenize_at(listed, "Host: evil.test\r\n").status, 403);
  server::Api keyed("127.0.0.1", 0, {"sesame"});
  keyed.open(model);
  EXPECT_EQ(tokenize_at(keyed, "Host: proxy.test\r\nx-api-key: sesame\r\n").status, 200);
}

TEST_F(Guard, WithoutTheKeyNoBodyIsReadAndNoPathShown) {
  model.name = "/home/ada/toy";
  model.public_name = "toy";
  server::Api keyed("127.0.0.1", 0, {"sesame"});
  keyed.open(model);
  for (const char* path : {"/generate", "/health", "/nowhere"}) {
    HttpClient visitor(keyed.http().port());
    visitor.send(upload_head(1 << 20, path));
    EXPECT_EQ(visitor.read_response().status, 401) << path;
  }
  HttpClient visitor(keyed.http().port());
  EXPECT_FALSE(has(visitor.get("/metrics").body, "/home"));
  EXPECT_TRUE(has(visitor.get("/metrics", "x-api-key: sesame\r\n").body, "/home/ada/toy"));
}

TEST_F(Guard, UploadsAndQueuedRequestsShareOneBudget) {
  std::deque<HttpClient> uploads;
  const auto upload = [&](size_t mebibytes) {
    uploads.emplace_back(port()).send(upload_head(mebibytes << 20));
    return uploads.back().read_head().status;
  };
  for (int i = 0; i < 12; ++i) ASSERT_EQ(upload(32), 100);
  EXPECT_EQ(upload(32), 503);
  for (int i = 0; i < 15; ++i) ASSERT_EQ(upload(8), 100);
  // 8 MiB are left, and each of these holds over 4.
  const std::string batch = R"({"text": "a", "sampling_params": {"n": 1100}})";
  const Job queued = submit("/generate", batch);
  EXPECT_EQ(upload(5), 503);
  HttpClient second(port());
  second.post("/generate", batch);
  EXPECT_EQ(second.read_response().status, 503);
  EXPECT_EQ(tokenize_at(api, "").status, 200);
}

TEST_F(Guard, OversizedRequestsAreRefusedWithTheirLimit) {
  std::string objects = R"({"text": "a", "x": [)";
  for (size_t i = 0; i < server::kMaxJsonValues; ++i) objects += "0,";
  EXPECT_TRUE(has(refusal("/generate", objects + "0]}"), "1048576 JSON values"));
  engine.shown_info.context_length = 2000;
  const Json echo{{"prompt", std::string(1000, 'a')}, {"echo", true}, {"logprobs", 64}, {"n", 128}};
  EXPECT_TRUE(has(refusal("/v1/completions", echo.dump()), "2097152 log-probabilities"));
}

TEST_F(Guard, AStrayLineEndNeitherHidesAHangUpNorSpoilsTheNextRequest) {
  std::optional<HttpClient> leaving(port());
  leaving->post("/generate", R"({"text": "a"})");
  const Job job = engine.take();
  leaving->send("\r\n");
  leaving.reset();
  EXPECT_TRUE(job.gets_cancelled());
  client.send("\r\n");
  EXPECT_EQ(client.get("/health").status, 200);
}

}  // namespace
}  // namespace tandem::test
